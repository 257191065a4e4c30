//! What is handed out: for each processor a static program, a .deb, an .rpm and a tarball.

pub mod deb;
pub mod layout;
pub mod rpm;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use self::layout::{CNI_LINKS, DOCS, Layout, UNITS};
use crate::{
    arch::Arch,
    musl,
    system::{self, root},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Packages {
    pub deb: PathBuf,
    pub rpm: PathBuf,
}

fn folder() -> PathBuf {
    root().join("target/dist")
}

pub fn run(sh: &Shell, arches: &[Arch]) -> Result<()> {
    sh.remove_path(folder())?;
    for &arch in arches {
        let packages = build(sh, arch)?;
        if arch == Arch::NATIVE {
            check(sh, &packages.deb)?;
        }
    }
    let _in_folder = sh.push_dir(folder());
    let files = sh.read_dir(".")?;
    let names = files.iter().filter_map(|it| it.file_name());
    sh.write_file("SHA256SUMS", cmd!(sh, "sha256sum {names...}").read()? + "\n")?;
    files.iter().for_each(|file| println!("{}", file.display()));
    Ok(())
}

pub fn build(sh: &Shell, arch: Arch) -> Result<Packages> {
    system::install(sh, &["binutils", "rpm"])?;
    let layout = Layout {
        arch,
        shaper: musl::shaper(sh, arch)?,
        native: musl::shaper(sh, Arch::NATIVE)?,
        source: root().into(),
    };
    let shaper = &layout.shaper;
    let headers = cmd!(sh, "readelf --program-headers --dynamic {shaper}").read()?;
    ensure!(!headers.contains("INTERP") && !headers.contains("NEEDED"), "{shaper:?} is not static");
    ensure!(headers.contains("file type is DYN"), "{shaper:?} always loads at the same address");

    let (folder, scratch) = (sh.create_dir(folder())?, sh.create_temp_dir()?);
    let (name, parent) = (format!("shaper-{VERSION}-{}-linux", arch.machine()), scratch.path());
    sh.copy_file(shaper, folder.join(&name))?;
    layout.write(sh, &parent.join(&name))?;
    let tar = cmd!(sh, "tar --create --gzip --owner=0 --group=0 --file {folder}/{name}.tar.gz");
    tar.arg("--directory").arg(parent).arg(&name).quiet().run()?;
    Ok(Packages { deb: deb::build(sh, &layout, &folder)?, rpm: rpm::build(sh, &layout, &folder)? })
}

/// What can be checked with no installation. `release-check` installs each package in a VM.
fn check(sh: &Shell, deb: &Path) -> Result<()> {
    system::install(sh, &["systemd"])?;
    let scratch = sh.create_temp_dir()?;
    let unpacked = scratch.path();
    cmd!(sh, "dpkg --extract {deb} {unpacked}").quiet().run()?;
    let shaper = unpacked.join("usr/bin/shaper");
    cmd!(sh, "{shaper} check {unpacked}/etc/shaper/policy.toml").quiet().ignore_stdout().run()?;
    let changelog = sh.read_file(unpacked.join(DOCS).join("CHANGELOG.md"))?;
    ensure!(changelog.contains(&format!("\n## {VERSION}\n")), "the changelog lacks {VERSION}");
    for (folder, _) in CNI_LINKS {
        let plugin = cmd!(sh, "{unpacked}/{folder}/shaper").env("CNI_COMMAND", "VERSION");
        ensure!(plugin.stdin("{}").read()?.contains("supportedVersions"), "{folder} has no plugin");
    }

    let units = sh.read_dir(unpacked.join(UNITS))?;
    for unit in &units {
        let text = sh.read_file(unit)?;
        sh.write_file(unit, text.replace("/usr/bin/shaper", &shaper.to_string_lossy()))?;
    }
    let complaints = cmd!(sh, "systemd-analyze verify --man=no {units...}").read_stderr()?;
    ensure!(!complaints.contains("shaper"), "systemd finds fault with the units:\n{complaints}");
    check_demo(sh, &shaper)
}

pub fn check_demo(sh: &Shell, program: &Path) -> Result<()> {
    let _outside_the_checkout = sh.push_dir("/");
    let demo = system::as_root(sh, program)?.arg("demo").ignore_stdout().run();
    demo.with_context(|| format!("the demo of {} failed", program.display()))
}
