//! Which CPUs take the frames of a card.

use std::{collections::BTreeSet, fs, path::Path};

use super::{driver, folder::names};

/// Drivers put one of these into the name of a receive queue's interrupt.
const MARKS_OF_QUEUES: [&str; 4] = ["rx", "input", "comp", "fp-"];

/// The CPUs that the interrupts of its receive queues go to. `None` if it is no PCI card, or is down.
pub fn cpus_of(device: u32) -> Option<BTreeSet<String>> {
    let folder = Path::new("/sys/bus/pci/devices").join(driver::bus_address(device).ok()?);
    let interrupts = names(&folder.join("msi_irqs")).map(|it| Path::new("/proc/irq").join(it));
    let serves_a_queue =
        |name: String| MARKS_OF_QUEUES.iter().any(|it| name.to_lowercase().contains(it));
    let (of_queues, others): (Vec<_>, Vec<_>) =
        interrupts.partition(|it| names(it).any(serves_a_queue));
    let interrupts = if of_queues.is_empty() { others } else { of_queues };
    let cpus = interrupts
        .iter()
        .filter_map(|it| fs::read_to_string(it.join("effective_affinity_list")).ok());
    let cpus = BTreeSet::from_iter(cpus.map(|it| it.trim().to_owned()).filter(|it| !it.is_empty()));
    (!cpus.is_empty()).then_some(cpus)
}

pub fn last_cpu_of(device: u32) -> Option<u32> {
    last_in(&cpus_of(device)?)
}

fn last_in(lists: &BTreeSet<String>) -> Option<u32> {
    lists.iter().flat_map(|list| list.split([',', '-'])).filter_map(|it| it.parse().ok()).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_cpu_is_found_by_number_in_lists_and_ranges() {
        assert_eq!(last_in(&["9", "0-3,64-95", "10"].map(String::from).into()), Some(95));
    }
}
