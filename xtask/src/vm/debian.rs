//! Downloads Debian's packages, of any release and processor, and unpacks them into the cache.
//! Nothing is installed on this machine, and its apt keeps its own lists.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::{
    arch::Arch,
    system,
    toolchain::{cache, lock_cache},
};

#[derive(Clone, Copy)]
pub struct Debian {
    /// Such as `bookworm`.
    pub release: &'static str,
    pub arch: Arch,
}

/// An apt with a folder of its own, which knows of no installed package.
pub struct Apt<'a> {
    sh: &'a Shell,
    home: PathBuf,
}

impl Debian {
    /// Gives the folder `name` of the cache. If that is missing, `fill` makes it first.
    pub fn cached(
        self,
        sh: &Shell,
        name: &str,
        fill: impl FnOnce(&Apt, &Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let folder = cache()?.join(name);
        let _lock = lock_cache(sh)?;
        if !folder.exists() {
            eprintln!("{name} is missing; downloading it from Debian.");
            let home = folder.with_added_extension("partial");
            sh.remove_path(&home)?;
            let tree = sh.create_dir(home.join("tree"))?;
            fill(&self.apt(sh, &home)?, &tree)?;
            fs::rename(tree, &folder)?;
            sh.remove_path(&home)?;
        }
        Ok(folder)
    }

    fn apt<'a>(self, sh: &'a Shell, home: &Path) -> Result<Apt<'a>> {
        let (release, arch, path) = (self.release, self.arch.debian(), home.display());
        let mut sources = format!("deb {} {release} main\n", mirror(sh, "Debian")?);
        // Debian 12 has its newer kernel only there.
        if release == "bookworm" {
            sources += &format!("deb {} {release}-security main\n", mirror(sh, "Debian-Security")?);
        }
        let settings = format!(
            r#"Dir {{ State "{path}"; State::status "{path}/status"; Cache "{path}"; }};
Dir::Etc {{ SourceList "{path}/sources.list"; SourceParts "-"; PreferencesParts "{path}/lists/partial"; }};
APT {{ Architecture "{arch}"; Sandbox::User "root"; Install-Recommends "false"; }};
#clear APT::Architectures;
#clear APT::Update;
APT::Architectures {{ "{arch}"; }};
"#
        );
        for (name, text) in [("sources.list", &*sources), ("apt.conf", &settings), ("status", "")] {
            sh.write_file(home.join(name), text)?;
        }
        for folder in ["lists/partial", "archives/partial"] {
            sh.create_dir(home.join(folder))?;
        }
        let apt = Apt { sh, home: home.into() };
        apt.command("apt-get").args(["update", "-qq", "--error-on=any"]).run()?;
        Ok(apt)
    }
}

/// The one that this machine uses.
fn mirror(sh: &Shell, label: &str) -> Result<String> {
    let query = cmd!(sh, "apt-get indextargets --format $(REPO_URI) 'Label: '{label}");
    if query.read()?.is_empty() {
        system::update_package_lists(sh)?;
    }
    let first = query.read()?.lines().next().map(String::from);
    first.with_context(|| format!("the VMs need a source of apt with the label {label}"))
}

impl Apt<'_> {
    pub fn command(&self, program: &str) -> Cmd<'_> {
        self.sh.cmd(program).arg("--config-file").arg(self.home.join("apt.conf")).quiet()
    }

    /// Unpacks one package, and none that it depends on.
    pub fn unpack(&self, package: &str, tree: &Path) -> Result<()> {
        let _in_archives = self.sh.push_dir(self.home.join("archives"));
        self.command("apt-get").args(["download", "-qq", package]).run()?;
        self.unpack_downloads(tree).map(drop)
    }

    /// Unpacks a whole system, whose dpkg takes the packages for installed. Their scripts have not run.
    pub fn bootstrap(&self, packages: &[&str], tree: &Path) -> Result<()> {
        let options = ["install", "-qq", "--yes", "--download-only", "?essential"];
        self.command("apt-get").args(options).args(packages).run()?;
        let status = self.unpack_downloads(tree)?;
        Ok(self.sh.write_file(tree.join("var/lib/dpkg/status"), status)?)
    }

    /// Gives what dpkg would note of them.
    fn unpack_downloads(&self, tree: &Path) -> Result<String> {
        let (sh, mut status) = (self.sh, String::new());
        let files = sh.read_dir(self.home.join("archives"))?;
        for deb in files.iter().filter(|it| it.extension() == Some("deb".as_ref())) {
            cmd!(sh, "dpkg --extract {deb} {tree}").quiet().run()?;
            let control = cmd!(sh, "dpkg-deb --field {deb}").read()?;
            status += &format!("{control}\nStatus: install ok installed\n\n");
        }
        Ok(status)
    }
}
