//! The .deb and the tarball, and a check of each way to install shaper.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{build, system};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const UNIT: &str = "usr/lib/systemd/system/shaper.service";

const FILES: [(&str, &str); 6] = [
    ("packaging/alerts.yml", "usr/share/doc/shaper/alerts.yml"),
    ("packaging/shaper.service", UNIT),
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
const MAINTAINER_SCRIPTS: [(&str, &str); 3] = [
    (
        "postinst",
        "systemd-sysusers shaper.conf\n[ ! -d /run/systemd/system ] || { systemctl daemon-reload; systemctl try-restart shaper; }",
    ),
    (
        "prerm",
        "[ \"$1\" != remove ] || [ ! -d /run/systemd/system ] || systemctl disable --now shaper",
    ),
    ("postrm", "[ ! -d /run/systemd/system ] || systemctl daemon-reload"),
];

/// Gives the .deb and the tarball.
pub fn build(sh: &Shell) -> Result<[PathBuf; 2]> {
    let shaper = build::release(sh, "shaper-user")?;
    let dist = sh.current_dir().join("target/dist");
    sh.remove_path(&dist)?;
    let name = format!("shaper-{VERSION}-{}-linux", std::env::consts::ARCH);
    let root = dist.join(&name);
    stage(sh, &shaper, &root)?;

    let tarball = dist.join(format!("{name}.tar.gz"));
    cmd!(sh, "tar --create --gzip --owner=0 --group=0 --file {tarball} --directory {dist} {name}")
        .quiet()
        .run()?;

    let architecture = cmd!(sh, "dpkg --print-architecture").read()?;
    let libc = cmd!(sh, "getconf GNU_LIBC_VERSION").read()?.replace("glibc ", "");
    let control = format!(
        "Package: shaper\nVersion: {VERSION}\nArchitecture: {architecture}\nSection: net\nPriority: optional\n\
         Maintainer: The shaper developers <root@localhost>\n\
         Depends: libc6 (>= {libc}), libgcc-s1, systemd | systemd-sysusers\n\
         Description: packet shaper with per-flow leaky buckets at XDP and TC\n"
    );
    sh.write_file(root.join("DEBIAN/control"), control)?;
    sh.write_file(root.join("DEBIAN/conffiles"), "/etc/shaper/policy.toml\n")?;
    for (name, commands) in MAINTAINER_SCRIPTS {
        let script = root.join("DEBIAN").join(name);
        sh.write_file(&script, format!("#!/bin/sh\nset -e\n{commands}\n"))?;
        cmd!(sh, "chmod 755 {script}").quiet().run()?;
    }
    let deb = dist.join(format!("shaper_{VERSION}_{architecture}.deb"));
    cmd!(sh, "chmod -R u=rwX,go=rX {root}").quiet().run()?;
    cmd!(sh, "dpkg-deb --root-owner-group --build {root} {deb}").quiet().ignore_stdout().run()?;
    sh.remove_path(root)?;
    Ok([deb, tarball])
}

fn stage(sh: &Shell, shaper: &Path, root: &Path) -> Result<()> {
    sh.copy_file(shaper, sh.create_dir(root.join("usr/bin"))?)?;
    for (source, target) in FILES {
        sh.write_file(root.join(target), sh.read_file(source)?)?;
    }
    for (shell, target) in COMPLETIONS {
        sh.write_file(root.join(target), cmd!(sh, "{shaper} completions {shell}").read()? + "\n")?;
    }
    let (docs, manuals) =
        (root.join("usr/share/doc/shaper"), sh.create_dir(root.join("usr/share/man/man1"))?);
    cmd!(sh, "cp --recursive docs examples LICENSE-APACHE {docs}").quiet().run()?;
    cmd!(sh, "{shaper} manuals {manuals}").quiet().run()?;
    Ok(cmd!(sh, "gzip --no-name --recursive {manuals}").quiet().run()?)
}

pub fn check(sh: &Shell) -> Result<()> {
    let [deb, _] = build(sh)?;
    let scratch = sh.create_temp_dir()?;
    let (unpacked, installed) = (scratch.path().join("deb"), scratch.path().join("cargo"));
    cmd!(sh, "dpkg --extract {deb} {unpacked}").run()?;
    let shaper = unpacked.join("usr/bin/shaper");
    cmd!(sh, "{shaper} check {unpacked}/etc/shaper/policy.toml").run()?;

    let unit = scratch.path().join("shaper.service");
    let text = sh.read_file(unpacked.join(UNIT))?;
    sh.write_file(&unit, text.replace("/usr/bin/shaper", &shaper.to_string_lossy()))?;
    let complaints = cmd!(sh, "systemd-analyze verify --man=no {unit}").read_stderr()?;
    let mut complaints = complaints.lines().filter(|line| line.contains("shaper.service"));
    ensure!(
        complaints.next().is_none(),
        "systemd finds fault with the unit: run systemd-analyze verify on it"
    );

    // It shares the workspace's build of the dependencies.
    let url = format!("file://{}", sh.current_dir().display());
    cmd!(sh, "cargo install --quiet --locked --git {url} --root {installed} shaper-user")
        .env("CARGO_TARGET_DIR", sh.current_dir().join("target"))
        .run()?;
    build_crates(sh)?;

    let _outside = sh.push_dir(scratch.path());
    for program in [shaper, installed.join("bin/shaper")] {
        let demo = system::as_root(sh, &program)?.arg("demo").ignore_stdout().run();
        demo.with_context(|| format!("the demo of {} failed", program.display()))?;
    }
    Ok(())
}

fn build_crates(sh: &Shell) -> Result<()> {
    let _target = sh.push_env("CARGO_TARGET_DIR", sh.current_dir().join("target/crates"));
    let _quicker = sh.push_env("CARGO_PROFILE_DEV_DEBUG", "false");
    // Cargo takes a packaged dependency for unchanged as long as its version is.
    cmd!(sh, "cargo clean --quiet --package shaper-common").run()?;
    let unpublished = ["--exclude=xtask", "--exclude=shaper-lab"];
    Ok(cmd!(sh, "cargo package --quiet --workspace --allow-dirty {unpublished...}").run()?)
}
