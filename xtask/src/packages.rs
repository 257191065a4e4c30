//! Each way to install shaper, and a check of it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    build,
    deb::{CHANGELOG, CNI_LINKS, Compression, INTEGRATIONS, Recipe, UNITS, VERSION},
    system::{self, root},
};

/// Builds the .deb and the tarball to hand out, in the release profile.
pub fn dist(sh: &Shell) -> Result<()> {
    system::install(sh, &["binutils", "systemd"])?;
    let recipe = Recipe::of_this_version(build::release(sh, "shaper")?);
    let (dist, scratch) = (root().join("target/dist"), sh.create_temp_dir()?);
    sh.remove_path(&dist)?;
    let deb = recipe.build(sh, &dist, Compression::Xz)?;

    let name = format!("shaper-{VERSION}-{}-linux", std::env::consts::ARCH);
    let (tarball, parent) = (dist.join(format!("{name}.tar.gz")), scratch.path());
    recipe.lay_out(sh, &parent.join(&name))?;
    cmd!(
        sh,
        "tar --create --gzip --owner=0 --group=0 --file {tarball} --directory {parent} {name}"
    )
    .quiet()
    .run()?;

    check_deb(sh, &deb)?;
    println!("{}\n{}", deb.display(), tarball.display());
    Ok(())
}

fn check_deb(sh: &Shell, deb: &Path) -> Result<()> {
    let scratch = sh.create_temp_dir()?;
    let unpacked = scratch.path();
    cmd!(sh, "dpkg --extract {deb} {unpacked}").run()?;
    let shaper = unpacked.join("usr/bin/shaper");
    cmd!(sh, "{shaper} check {unpacked}/etc/shaper/policy.toml").run()?;
    for (_, path) in INTEGRATIONS {
        ensure!(unpacked.join(path).exists(), "the .deb lacks {path}");
    }
    let changelog = sh.read_file(unpacked.join(CHANGELOG.1))?;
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

fn check_demo(sh: &Shell, program: &Path) -> Result<()> {
    let _outside_the_checkout = sh.push_dir("/");
    let demo = system::as_root(sh, program)?.arg("demo").ignore_stdout().run();
    demo.with_context(|| format!("the demo of {} failed", program.display()))
}

/// In the dev profile, whose dependencies the tests have built already.
pub fn check_crates(sh: &Shell) -> Result<()> {
    let _apart = build::apart(sh, &root().join("target/crates"));
    // Cargo would take what it has built of our crates from one source for those of the next.
    let crates = ["common", "policy", "engine", "datapath", "user"];
    let crates = &crates.map(|name| format!("--package=shaper-{name}"));
    let clean = || cmd!(sh, "cargo clean --quiet {crates...}").run();

    // With `--git`, cargo builds the last commit, and does not look for the checkout's settings.
    let (url, settings) =
        (format!("file://{}", root().display()), root().join(".cargo/config.toml"));
    let commit = cmd!(sh, "git rev-parse HEAD").read()?;
    for source in
        [&["--git", &url, "--rev", &commit, "shaper-user"][..], &["--path", "shaper-user"]]
    {
        clean()?;
        let scratch = sh.create_temp_dir()?;
        let folder = scratch.path();
        cmd!(sh, "cargo install --debug --locked --config {settings} --root {folder} {source...}")
            .run()?;
        check_demo(sh, &folder.join("bin/shaper"))?;
    }
    clean()?;
    let unpublished = ["--exclude=xtask", "--exclude=shaper-lab"];
    Ok(cmd!(sh, "cargo package --workspace --allow-dirty {unpublished...}").run()?)
}
