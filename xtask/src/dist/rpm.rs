//! The package for Fedora, Red Hat, SUSE and their relatives.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use super::layout::{AFTER_INSTALL, AFTER_REMOVAL, BEFORE_REMOVAL, DOCS, Layout, SUMMARY};

/// The programs that the package's scripts run.
const REQUIRED: &str = "/bin/sh /usr/bin/systemd-sysusers";

/// Gives the .rpm, which it has put in `folder`.
pub fn build(sh: &Shell, layout: &Layout, folder: &Path) -> Result<PathBuf> {
    let scratch = sh.create_temp_dir()?;
    let tree = scratch.path();
    layout.write(sh, tree)?;
    let settings = cmd!(sh, "find {tree}/etc -type f -printf '%%config(noreplace) /etc/%P\n'");
    let others = cmd!(sh, "find {tree} ! -type d ! -path {tree}/etc/* ! -path {tree}/{DOCS}/*");
    let (settings, others) = (settings.read()?, others.args(["-printf", "/%P\n"]).read()?);
    let (version, license) = (layout.version(sh)?, env!("CARGO_PKG_LICENSE"));
    // A script's argument is the number of versions that stay installed: 1 in an upgrade.
    let spec = format!(
        "Name: shaper
Version: {version}
Release: 1
Summary: {SUMMARY}
License: {license}
AutoReqProv: no
Requires(post): {REQUIRED}
%description
{SUMMARY}.
%install
cp --archive '{tree}/.' %{{buildroot}}
%post
{AFTER_INSTALL}
%preun
[ \"$1\" != 0 ] || {BEFORE_REMOVAL}
%postun
{AFTER_REMOVAL}
%files
%dir /etc/shaper
%doc /{DOCS}
{settings}
{others}
",
        tree = tree.display()
    );
    let rpm = folder.join(format!("shaper-{version}-1.{}.rpm", layout.arch.machine()));
    rpmbuild(sh, &spec, layout.arch.machine(), &rpm)?;
    Ok(rpm)
}

/// On Debian rpm knows of no installed program. This empty package vouches for those that ours needs.
pub fn build_base(sh: &Shell, folder: &Path) -> Result<PathBuf> {
    let spec = format!(
        "Name: base\nVersion: 1\nRelease: 1\nSummary: base\nLicense: MIT\nProvides: {REQUIRED}\n\
         %description\n%files\n"
    );
    let rpm = folder.join("base.rpm");
    rpmbuild(sh, &spec, "noarch", &rpm)?;
    Ok(rpm)
}

fn rpmbuild(sh: &Shell, spec: &str, arch: &str, rpm: &Path) -> Result<()> {
    let scratch = sh.create_temp_dir()?;
    let top = scratch.path();
    sh.write_file(top.join("spec"), spec)?;
    let macros = [
        &format!("_topdir {}", top.display()),
        &format!("_dbpath {}/db", top.display()),
        "_rpmfilename built.rpm",
        "_buildhost localhost",
        "_binary_payload w1.xzdio",
        "_build_id_links none",
        // Or it would strip and compress the files again, with the tools of this machine.
        "__os_install_post %{nil}",
    ];
    let macros = macros.into_iter().flat_map(|it| ["--define", it]);
    cmd!(sh, "rpmbuild -bb --quiet --target {arch}-linux {macros...} {top}/spec")
        .quiet()
        .ignore_stdout()
        .run()?;
    Ok(sh.copy_file(top.join("RPMS/built.rpm"), rpm)?)
}
