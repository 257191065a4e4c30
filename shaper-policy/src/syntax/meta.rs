//! What tells whose packet it is, apart from its headers: a cgroup, a systemd unit or a mark.

use std::{fmt, str::FromStr};

use shaper_common::classify::MAX_CGROUP_LEVELS;
use wildmatch::WildMatch;

use super::values::{as_text, display_as_inner};

/// A cgroup, from the root of the hierarchy. It starts with a slash.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CgroupPath(pub String);

pub fn components(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|it| !it.is_empty())
}

/// Whether `path` is `top`, or lies below it.
pub fn is_within(path: &str, top: &str) -> bool {
    let mut rest = components(path);
    components(top).all(|component| rest.next() == Some(component))
}

impl FromStr for CgroupPath {
    type Err = String;

    /// Also accepts a path under the cgroup mount, and a line of `/proc/PID/cgroup`.
    fn from_str(text: &str) -> Result<Self, String> {
        let prefixes = ["0::", "/sys/fs/cgroup/unified", "/sys/fs/cgroup"];
        let is_whole = |rest: &&str| rest.is_empty() || rest.starts_with('/');
        let path = prefixes.iter().find_map(|it| text.strip_prefix(it).filter(is_whole));
        let parts = Vec::from_iter(components(path.unwrap_or(text)));
        if text.contains(['*', '?']) {
            Err(format!("`{text}`: a path has no wildcards; name the cgroup above, or use `unit`"))
        } else if text.is_empty() || parts.iter().any(|it| matches!(*it, "." | "..")) {
            Err(format!("`{text}` is no cgroup: write one like /system.slice/ssh.service"))
        } else if parts.len() >= MAX_CGROUP_LEVELS as usize {
            Err(format!("`{text}` is over the limit of {} levels", MAX_CGROUP_LEVELS - 1))
        } else {
            Ok(Self(format!("/{}", parts.join("/"))))
        }
    }
}

/// A unit of the system's manager, with its suffix. `*` and `?` are wildcards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unit(pub String);

impl Unit {
    const ROOT: &str = "-.slice";
    const WITH_PROCESSES: [&str; 6] = ["service", "scope", "slice", "socket", "mount", "swap"];
    const OTHERS: [&str; 5] = ["timer", "target", "path", "device", "automount"];

    /// Whether the cgroup is this unit's, or lies below it.
    ///
    /// The manager's own cgroups are nested slices, with one more unit in the last. Whatever lies
    /// below that has been named by a user or a container, who must not pass for a system's unit.
    pub fn owns(&self, path: &str) -> bool {
        let pattern = WildMatch::new(&self.0);
        let slices = components(path).take_while(|it| is_slice(it)).count();
        // systemd puts `_` ahead of a name that could clash with one of the kernel's files.
        let mut units =
            components(path).take(slices + 1).map(|it| it.strip_prefix('_').unwrap_or(it));
        self.0 == Self::ROOT || units.any(|unit| pattern.matches(unit))
    }

    /// Two services with plain names are apart, and a slice or a pattern may hold anything.
    pub fn may_overlap(&self, other: &Self) -> bool {
        self == other || [self, other].iter().any(|it| is_slice(&it.0) || it.0.contains(['*', '?']))
    }

    /// Whether the system's manager may put units below this cgroup.
    pub fn may_lie_below(path: &str) -> bool {
        components(path).all(is_slice)
    }

    /// Where systemd puts a service that names no slice.
    pub fn usual_cgroup(&self) -> CgroupPath {
        CgroupPath(format!("/system.slice/{}", self.0))
    }
}

fn is_slice(name: &str) -> bool {
    name.ends_with(".slice")
}

impl FromStr for Unit {
    type Err = String;

    /// As for `systemctl`, a name with no suffix is a service.
    fn from_str(text: &str) -> Result<Self, String> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || ":-_.\\@*?".contains(c);
        let (stem, suffix) = text.rsplit_once('.').unwrap_or((text, ""));
        if stem.is_empty() || text.len() > 255 || !text.chars().all(is_allowed) {
            Err(format!("`{text}` cannot be a unit's name; `systemctl list-units` lists them"))
        } else if Self::OTHERS.contains(&suffix) {
            Err(format!(
                "`{text}` runs no process itself: name the service, such as {stem}.service"
            ))
        } else if stem.ends_with('@') {
            Err(format!("`{text}` is a template: name an instance, or all with {stem}*.service"))
        } else if Self::WITH_PROCESSES.contains(&suffix) || text.ends_with('*') {
            Ok(Self(text.into()))
        } else {
            Ok(Self(format!("{text}.service")))
        }
    }
}

/// The packets whose mark has `value` in the bits of `mask`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub value: u32,
    pub mask: u32,
}

impl Mark {
    pub fn covers(self, other: Self) -> bool {
        self.mask & !other.mask == 0 && self.overlaps(other)
    }

    pub fn overlaps(self, other: Self) -> bool {
        (self.value ^ other.value) & self.mask & other.mask == 0
    }
}

/// In decimal, or in hexadecimal after `0x`.
pub fn number(text: &str) -> Option<u32> {
    match text.to_lowercase().strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

impl FromStr for Mark {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (value, mask) = text.split_once('/').unwrap_or((text, "0xffffffff"));
        match number(value).zip(number(mask)) {
            None => Err(format!(
                "`{text}` is no mark of 32 bits: write one like 7, 0x10 or 0x100/0xff00"
            )),
            Some((_, 0)) => Err(format!("`{text}` has an empty mask, which every packet fits")),
            Some((value, mask)) if value & !mask != 0 => {
                Err(format!("`{text}` has bits outside its mask, so no packet fits it"))
            }
            Some((value, mask)) => Ok(Self { value, mask }),
        }
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.mask {
            u32::MAX => write!(f, "{:#x}", self.value),
            mask => write!(f, "{:#x}/{mask:#x}", self.value),
        }
    }
}

display_as_inner!(CgroupPath, Unit);
as_text!(CgroupPath, Unit);

#[cfg(test)]
mod tests {
    use super::*;

    fn read<T: FromStr<Err = String> + fmt::Display>(text: &str) -> String {
        text.parse::<T>().map_or_else(|why| why, |it| it.to_string())
    }

    #[test]
    fn a_cgroup_is_read_as_people_find_it() {
        for text in [
            "/a/b",
            "a/b/",
            "//a//b",
            "0::/a/b",
            "/sys/fs/cgroup/a/b",
            "/sys/fs/cgroup/unified/a/b",
        ] {
            assert_eq!(read::<CgroupPath>(text), "/a/b");
        }
        assert_eq!(["/", "/sys/fs/cgroup"].map(read::<CgroupPath>), ["/"; 2]);
        assert!(read::<CgroupPath>("/a/../b").contains("is no cgroup"));
        assert!(read::<CgroupPath>("/a/*").contains("no wildcards"));
        assert_eq!(
            ["/a", "/a/b", "/ab", "/"].map(|it| is_within(it, "/a")),
            [true, true, false, false]
        );
    }

    #[test]
    fn a_unit_is_read_as_systemctl_reads_it() {
        let names = ["restic", "php8.2-fpm", "docker-*.scope", "user.slice", "ssh*"];
        let units =
            ["restic.service", "php8.2-fpm.service", "docker-*.scope", "user.slice", "ssh*"];
        assert_eq!(names.map(read::<Unit>), units);
        assert!(read::<Unit>("restic.timer").contains("such as restic.service"));
        assert!(read::<Unit>("getty@.service").contains("getty@*.service"));
        assert!(read::<Unit>("/system.slice/a.service").contains("cannot be"));
    }

    #[test]
    fn only_the_systems_manager_names_units() {
        let owns = |unit: &str, path| unit.parse::<Unit>().unwrap().owns(path);
        assert!(
            owns("a", "/system.slice/a.service")
                && owns("a", "/b.slice/b-c.slice/a.service/worker")
        );
        assert!(
            owns("b.slice", "/b.slice/b-c.slice/a.service")
                && owns("cpu", "/system.slice/_cpu.service")
        );
        assert!(!owns("a", "/user.slice/user-1000.slice/user@1000.service/app.slice/a.service"));
        assert!(owns("-.slice", "/") && owns("-.slice", "/system.slice/a.service"));
        assert!(!owns("a", "/machine.slice/box.scope/system.slice/a.service"));
    }

    #[test]
    fn a_mark_may_have_a_mask() {
        assert_eq!(
            ["16", "0X10", "0x100/0xFF00"].map(read::<Mark>),
            ["0x10", "0x10", "0x100/0xff00"]
        );
        for (text, why) in
            [("0x101/0xff00", "outside"), ("0/0", "empty"), ("4294967296", "32 bits")]
        {
            assert!(read::<Mark>(text).contains(why), "{text}");
        }
    }
}
