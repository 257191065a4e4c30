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

/// All of it in the dev profile, whose dependencies the tests have built already.
pub fn check(sh: &Shell) -> Result<()> {
    let (recipe, scratch) =
        (Recipe::of_this_version(build::tests(sh)?.shaper), sh.create_temp_dir()?);
    check_deb(sh, &recipe.build(sh, scratch.path(), Compression::None)?)?;

    let _apart = build::apart(sh, &root().join("target/crates"));
    let installed = scratch.path().join("cargo");
    // With `--git` and a shared build, cargo installs what it has built from an earlier commit.
    cmd!(sh, "cargo install --debug --locked --path shaper-user --root {installed}").run()?;
    check_demo(sh, &installed.join("bin/shaper"))?;
    check_crates(sh)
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

fn check_crates(sh: &Shell) -> Result<()> {
    // Cargo takes a packaged dependency for unchanged as long as its version is.
    let libraries = ["common", "policy", "engine", "datapath"];
    let libraries = libraries.map(|name| format!("--package=shaper-{name}"));
    cmd!(sh, "cargo clean --quiet {libraries...}").run()?;
    // A packaged crate has no profiles, and these are the workspace's.
    let profile = ["opt-level=1", "debug=false"]
        .map(|setting| format!(r#"--config=profile.dev.package."*".{setting}"#));
    let unpublished = ["--exclude=xtask", "--exclude=shaper-lab"];
    Ok(cmd!(sh, "cargo package --workspace --allow-dirty {profile...} {unpublished...}").run()?)
}
