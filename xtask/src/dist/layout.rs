//! The files of an installation, which every kind of package has in the same places.

use std::{
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::arch::Arch;

pub const SUMMARY: &str = "Packet shaper with per-flow leaky buckets at XDP and TC";
pub const UNITS: &str = "usr/lib/systemd/system";
pub const DOCS: &str = "usr/share/doc/shaper";

/// Where runtimes look for CNI plugins: most in the first, and Debian's builds in the second. Each
/// has the way back to the program.
pub const CNI_LINKS: [(&str, &str); 2] =
    [("opt/cni/bin", "../../../usr/bin/shaper"), ("usr/lib/cni", "../../bin/shaper")];

/// What systemd has to be told as a package comes and goes, where it runs at all.
pub const AFTER_INSTALL: &str = "systemd-sysusers shaper.conf
[ -d /run/systemd/system ] || exit 0
systemctl daemon-reload
systemctl try-restart shaper";
pub const BEFORE_REMOVAL: &str = "[ ! -d /run/systemd/system ] || systemctl disable --now shaper";
pub const AFTER_REMOVAL: &str = "[ ! -d /run/systemd/system ] || systemctl daemon-reload";

const FILES: [(&str, &str); 8] = [
    ("packaging/sysusers.conf", "usr/lib/sysusers.d/shaper.conf"),
    ("packaging/policy.toml", "etc/shaper/policy.toml"),
    ("packaging/fail2ban.conf", "etc/fail2ban/action.d/shaper.conf"),
    ("packaging/alerts.yml", "usr/share/doc/shaper/alerts.yml"),
    ("packaging/dashboard.json", "usr/share/doc/shaper/dashboard.json"),
    ("packaging/shaper.service", "usr/lib/systemd/system/shaper.service"),
    ("packaging/shaper-prepare.service", "usr/lib/systemd/system/shaper-prepare.service"),
    ("LICENSE-MIT", "usr/share/doc/shaper/copyright"),
];

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/shaper"),
    ("fish", "usr/share/fish/vendor_completions.d/shaper.fish"),
    ("zsh", "usr/share/zsh/vendor-completions/_shaper"),
];

pub struct Layout {
    pub arch: Arch,
    pub shaper: PathBuf,
    /// A build that runs on this machine, to write the manuals and completions.
    pub native: PathBuf,
    /// The tree with `packaging/` and the manual.
    pub source: PathBuf,
}

impl Layout {
    pub fn version(&self, sh: &Shell) -> Result<String> {
        Ok(sh.cmd(&self.native).arg("--version").read()?.replace("shaper ", ""))
    }

    pub fn write(&self, sh: &Shell, tree: &Path) -> Result<()> {
        let (native, _in_source) = (&self.native, sh.push_dir(&self.source));
        sh.copy_file(&self.shaper, sh.create_dir(tree.join("usr/bin"))?.join("shaper"))?;
        for (source, target) in FILES {
            sh.write_file(tree.join(target), sh.read_file(source)?)?;
        }
        for (folder, program) in CNI_LINKS {
            symlink(program, sh.create_dir(tree.join(folder))?.join("shaper"))?;
        }
        for (shell, target) in COMPLETIONS {
            let script = cmd!(sh, "{native} completions {shell}").read()?;
            sh.write_file(tree.join(target), script + "\n")?;
        }
        // The last release has no changelog.
        let texts = ["README.md", "CHANGELOG.md", "LICENSE-APACHE", "docs", "examples"];
        let texts = texts.into_iter().filter(|it| sh.path_exists(it));
        cmd!(sh, "cp --recursive {texts...} {tree}/{DOCS}").quiet().run()?;
        let manuals = sh.create_dir(tree.join("usr/share/man/man1"))?;
        cmd!(sh, "{native} manuals {manuals}").quiet().run()?;
        cmd!(sh, "gzip --no-name --recursive {manuals}").quiet().run()?;
        Ok(cmd!(sh, "chmod -R u=rwX,go=rX {tree}").quiet().run()?)
    }
}
