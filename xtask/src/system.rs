//! The checkout, root, and Debian's packages.

use std::{ffi::OsStr, fs, os::unix::fs::MetadataExt, path::Path, thread};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

/// Where the system's tools are, which a user's own path may lack.
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Tests start the servers that they need. None of these units may start by itself, on the machine's
/// addresses, because we have installed its package.
const SERVERS: [(&str, &str); 9] = [
    ("bird2", "bird"),
    ("exabgp", "exabgp"),
    ("fail2ban", "fail2ban"),
    ("nginx-light", "nginx"),
    ("nsd", "nsd"),
    ("prometheus", "prometheus"),
    ("rabbitmq-server", "rabbitmq-server"),
    ("rabbitmq-server", "epmd"),
    ("rabbitmq-server", "epmd.socket"),
];

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in a workspace")
}

pub fn shell() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(root());
    Ok(sh)
}

/// Does both at once, each to its end.
pub fn side_by_side<A: Send, B>(
    first: impl FnOnce(&Shell) -> Result<A> + Send,
    second: impl FnOnce(&Shell) -> Result<B>,
) -> Result<(A, B)> {
    thread::scope(|scope| {
        let first = scope.spawn(|| first(&shell()?));
        let second = second(&shell()?);
        Ok((first.join().expect("a task panicked")?, second?))
    })
}

pub fn as_root(sh: &Shell, program: impl AsRef<OsStr>) -> Result<Cmd<'_>> {
    let is_root = fs::metadata("/proc/self")?.uid() == 0;
    let command = if is_root { cmd!(sh, "env") } else { cmd!(sh, "sudo env") };
    Ok(command
        .arg(format!("PATH={SYSTEM_PATH}"))
        .arg("DEBIAN_FRONTEND=noninteractive")
        .arg(program)
        .quiet())
}

pub fn install_compiler(sh: &Shell) -> Result<()> {
    let is_there = cmd!(sh, "cc --version").ignore_stderr().read().is_ok();
    if is_there { Ok(()) } else { install(sh, &["gcc", "libc6-dev"]) }
}

pub fn install(sh: &Shell, packages: &[&str]) -> Result<()> {
    let is_missing = |package: &&str| {
        let format = "${db:Status-Status}";
        let status =
            cmd!(sh, "dpkg-query --show --showformat={format} {package}").ignore_stderr().read();
        !status.is_ok_and(|status| status == "installed")
    };
    let missing = Vec::from_iter(packages.iter().copied().filter(is_missing));
    if missing.is_empty() {
        return Ok(());
    }
    let list = missing.join(" ");
    eprintln!("These packages are missing; installing them: {list}");
    update_package_lists(sh)?;
    let options = ["install", "-qq", "--yes", "--no-install-recommends"];
    let servers = SERVERS.iter().filter(|(package, _)| missing.contains(package));
    let units = Vec::from_iter(servers.map(|(_, unit)| unit));
    // It fails where no systemd runs, and then nothing starts anyway.
    let systemctl = |verb: &[&str]| {
        let command = as_root(sh, "systemctl").ok().filter(|_| !units.is_empty())?;
        command.args(verb).args(&units).ignore_stderr().run().ok()
    };
    systemctl(&["mask", "--runtime"]);
    let installed = as_root(sh, "apt-get")?.args(options).args(&missing).ignore_stdout().run();
    systemctl(&["unmask", "--runtime"]);
    systemctl(&["disable"]);
    installed.with_context(|| format!("cannot install {list}"))
}

pub fn update_package_lists(sh: &Shell) -> Result<()> {
    as_root(sh, "apt-get")?
        .args(["update", "-qq"])
        .run()
        .context("this task needs Debian's package manager")
}

/// For a shell.
pub fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
