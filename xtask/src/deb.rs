//! Lays out the files of an installation, and makes a .deb of them.

use std::{
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::system::root;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const UNITS: &str = "usr/lib/systemd/system";

/// What other programs read.
pub const INTEGRATIONS: [(&str, &str); 3] = [
    ("packaging/alerts.yml", "usr/share/doc/shaper/alerts.yml"),
    ("packaging/dashboard.json", "usr/share/doc/shaper/dashboard.json"),
    ("packaging/fail2ban.conf", "etc/fail2ban/action.d/shaper.conf"),
];

/// Where runtimes look for CNI plugins: most in the first, and Debian's builds in the second. Each
/// has the way back to the program.
pub const CNI_LINKS: [(&str, &str); 2] =
    [("opt/cni/bin", "../../../usr/bin/shaper"), ("usr/lib/cni", "../../bin/shaper")];

pub const CHANGELOG: (&str, &str) = ("CHANGELOG.md", "usr/share/doc/shaper/CHANGELOG.md");

const FILES: [(&str, &str); 4] = [
    ("packaging/sysusers.conf", "usr/lib/sysusers.d/shaper.conf"),
    ("packaging/policy.toml", "etc/shaper/policy.toml"),
    ("README.md", "usr/share/doc/shaper/README.md"),
    ("LICENSE-MIT", "usr/share/doc/shaper/copyright"),
];

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/shaper"),
    ("fish", "usr/share/fish/vendor_completions.d/shaper.fish"),
    ("zsh", "usr/share/zsh/vendor-completions/_shaper"),
];

/// What systemd has to be told as the package comes and goes, where it runs at all.
pub const MAINTAINER_SCRIPTS: [(&str, &str); 3] = [
    (
        "postinst",
        r#"systemd-sysusers shaper.conf
[ -d /run/systemd/system ] || exit 0
systemctl daemon-reload
systemctl try-restart shaper"#,
    ),
    (
        "prerm",
        r#"[ "$1" != remove ] || [ ! -d /run/systemd/system ] || systemctl disable --now shaper"#,
    ),
    ("postrm", "[ ! -d /run/systemd/system ] || systemctl daemon-reload"),
];

pub struct Recipe {
    pub shaper: PathBuf,
    /// The tree with `packaging/` and the manual.
    pub source: PathBuf,
}

#[derive(Clone, Copy)]
pub enum Compression {
    Xz,
    None,
}

impl Recipe {
    pub fn of_this_version(shaper: PathBuf) -> Self {
        Self { shaper, source: root().into() }
    }

    pub fn lay_out(&self, sh: &Shell, tree: &Path) -> Result<()> {
        let (shaper, _in_source) = (&self.shaper, sh.push_dir(&self.source));
        let installed = sh.create_dir(tree.join("usr/bin"))?.join("shaper");
        cmd!(sh, "strip -o {installed} {shaper}").quiet().run()?;
        // 0.1.0 has none.
        let changelog = Some(CHANGELOG).filter(|(source, _)| sh.path_exists(source));
        for (source, target) in FILES.into_iter().chain(INTEGRATIONS).chain(changelog) {
            sh.write_file(tree.join(target), sh.read_file(source)?)?;
        }
        let (packaging, units) = (sh.read_dir("packaging")?, sh.create_dir(tree.join(UNITS))?);
        for unit in packaging.iter().filter(|it| it.extension() == Some("service".as_ref())) {
            sh.copy_file(unit, &units)?;
        }
        for (folder, program) in CNI_LINKS {
            symlink(program, sh.create_dir(tree.join(folder))?.join("shaper"))?;
        }
        for (shell, target) in COMPLETIONS {
            let script = cmd!(sh, "{shaper} completions {shell}").read()?;
            sh.write_file(tree.join(target), script + "\n")?;
        }
        let (docs, manuals) =
            (tree.join("usr/share/doc/shaper"), sh.create_dir(tree.join("usr/share/man/man1"))?);
        cmd!(sh, "cp --recursive docs examples LICENSE-APACHE {docs}").quiet().run()?;
        cmd!(sh, "{shaper} manuals {manuals}").quiet().run()?;
        cmd!(sh, "gzip --no-name --recursive {manuals}").quiet().run()?;
        Ok(cmd!(sh, "chmod -R u=rwX,go=rX {tree}").quiet().run()?)
    }

    /// Gives the .deb, which it has put in `folder`.
    pub fn build(&self, sh: &Shell, folder: &Path, compression: Compression) -> Result<PathBuf> {
        let scratch = sh.create_temp_dir()?;
        let tree = scratch.path();
        let shaper = &self.shaper;
        let version = cmd!(sh, "{shaper} --version").read()?.replace("shaper ", "");
        let architecture = cmd!(sh, "dpkg --print-architecture").read()?;
        let libc = cmd!(sh, "getconf GNU_LIBC_VERSION").read()?.replace("glibc ", "");
        let control = format!(
            "Package: shaper\nVersion: {version}\nArchitecture: {architecture}\nSection: net\nPriority: optional\n\
             Maintainer: The shaper developers <root@localhost>\n\
             Depends: libc6 (>= {libc}), libgcc-s1, systemd | systemd-sysusers\n\
             Description: packet shaper with per-flow leaky buckets at XDP and TC\n"
        );
        sh.write_file(tree.join("DEBIAN/control"), control)?;
        for (name, commands) in MAINTAINER_SCRIPTS {
            let script = tree.join("DEBIAN").join(name);
            sh.write_file(&script, format!("#!/bin/sh\nset -e\n{commands}\n"))?;
            cmd!(sh, "chmod 755 {script}").quiet().run()?;
        }
        self.lay_out(sh, tree)?;
        let conffiles = cmd!(sh, "find {tree}/etc -type f -printf '/etc/%P\n'").read()?;
        sh.write_file(tree.join("DEBIAN/conffiles"), conffiles + "\n")?;
        let deb = sh.create_dir(folder)?.join(format!("shaper_{version}_{architecture}.deb"));
        let compression = match compression {
            Compression::Xz => "-Zxz",
            Compression::None => "-Znone",
        };
        let dpkg = cmd!(sh, "dpkg-deb --root-owner-group {compression} --build {tree} {deb}");
        dpkg.quiet().ignore_stdout().run()?;
        Ok(deb)
    }
}
