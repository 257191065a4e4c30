//! The package for Debian and its relatives.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use super::layout::{AFTER_INSTALL, AFTER_REMOVAL, BEFORE_REMOVAL, Layout, SUMMARY};

/// An upgrade runs `prerm` too, and must not stop the daemon.
pub fn maintainer_scripts() -> [(&'static str, String); 3] {
    [
        ("postinst", AFTER_INSTALL.into()),
        ("prerm", format!(r#"[ "$1" != remove ] || {BEFORE_REMOVAL}"#)),
        ("postrm", AFTER_REMOVAL.into()),
    ]
}

/// Gives the .deb, which it has put in `folder`.
pub fn build(sh: &Shell, layout: &Layout, folder: &Path) -> Result<PathBuf> {
    let scratch = sh.create_temp_dir()?;
    let tree = scratch.path();
    let (version, arch) = (layout.version(sh)?, layout.arch.debian());
    for (name, commands) in maintainer_scripts() {
        let script = tree.join("DEBIAN").join(name);
        sh.write_file(&script, format!("#!/bin/sh\nset -e\n{commands}\n"))?;
        cmd!(sh, "chmod 755 {script}").quiet().run()?;
    }
    layout.write(sh, tree)?;
    let usage = cmd!(sh, "du --summarize --apparent-size -k {tree}").read()?;
    let kilobytes = usage.split_whitespace().next().unwrap_or_default();
    let control = format!(
        "Package: shaper
Version: {version}
Architecture: {arch}
Section: net
Priority: optional
Maintainer: The shaper developers <root@localhost>
Installed-Size: {kilobytes}
Depends: systemd | systemd-sysusers
Description: {SUMMARY}
"
    );
    sh.write_file(tree.join("DEBIAN/control"), control)?;
    let conffiles = cmd!(sh, "find {tree}/etc -type f -printf '/etc/%P\n'").read()?;
    sh.write_file(tree.join("DEBIAN/conffiles"), conffiles + "\n")?;
    let deb = sh.create_dir(folder)?.join(format!("shaper_{version}_{arch}.deb"));
    let dpkg = cmd!(sh, "dpkg-deb --root-owner-group -Zxz -z1 --build {tree} {deb}");
    dpkg.quiet().ignore_stdout().run()?;
    Ok(deb)
}
