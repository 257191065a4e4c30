//! What the manual shows is what the program takes.

use std::{fs, process::Command};

use shaper_lab::net::stdout_of;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn page(name: &str) -> String {
    fs::read_to_string(format!("{ROOT}/{name}")).unwrap()
}

#[track_caller]
fn run(line: &str) -> String {
    stdout_of(
        Command::new(crate::this_version())
            .current_dir(ROOT)
            .args(line.split_whitespace())
            .output()
            .unwrap(),
    )
}

#[test]
fn its_policy_is_valid_and_it_lists_every_field() {
    let (manual, file) = (page("docs/policy.md"), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, manual.split("```").nth(1).unwrap().trim_start_matches("toml")).unwrap();
    assert!(run(&format!("check {}", file.path().display())).contains("2 rules"));
    let pools = manual.split("```").nth(3).unwrap().trim_start_matches("toml");
    fs::write(&file, format!("[[interface]]\nname = 'eth0'{pools}")).unwrap();
    assert!(run(&format!("check {}", file.path().display())).contains("is valid"));
    let help = run("add --help");
    let (fields, _) =
        help.split_once("Which packets").unwrap().1.split_once("For a subscriber").unwrap();
    let flags = fields.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
    for field in flags.map(|flag| flag.replace('-', "_")) {
        assert!(manual.contains(&format!("`{field}`")), "{field}");
    }
}

#[test]
fn its_plans_are_as_it_says() {
    let (manual, folder) = (page("docs/plans.md"), tempfile::tempdir().unwrap());
    let block = |place| manual.split("```").nth(place).unwrap().split_once('\n').unwrap().1;
    let policy = folder.path().join("policy.toml");
    fs::write(&policy, format!("[[interface]]\nname = 'eth0'\n{}", block(1))).unwrap();
    fs::write(folder.path().join("plans.csv"), block(3)).unwrap();
    for (packet, words) in [
        ("--src 100.64.0.17 --dst 203.0.113.1", "20 Mbit/s"),
        ("--src 100.64.0.30 --dst 203.0.113.1", "drop (denied)"),
        ("--src 100.64.0.30 --dst 192.0.2.80", "verdict  pass"),
    ] {
        let said = run(&format!("explain --config {} {packet}", policy.display()));
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn its_recipes_are_accepted() {
    let manual = page("docs/commands.md");
    let recipes = Vec::from_iter(
        manual
            .split_once("## From other tools")
            .unwrap()
            .1
            .lines()
            .filter_map(|row| row.split_once("| `--")),
    );
    assert_eq!(recipes.len(), 5);
    for (_, flags) in recipes {
        run(&format!("simulate examples/dns.pcap --{}", flags.trim_end_matches("` |")));
    }
    assert!(
        run(page("README.md")
            .lines()
            .find_map(|line| line.strip_prefix("shaper simulate").map(|_| &line[7..]))
            .unwrap())
        .contains("queries")
    );
}

/// As GitHub makes it of a heading.
fn anchor(heading: &str) -> String {
    let kept = heading.trim().chars().filter(|it| it.is_alphanumeric() || " -_".contains(*it));
    String::from_iter(kept).to_lowercase().replace(' ', "-")
}

#[test]
fn its_links_lead_somewhere() {
    let files = ["", "docs", "docs/guides"].map(|it| fs::read_dir(format!("{ROOT}/{it}")).unwrap());
    let pages = files.into_iter().flatten().map(|it| it.unwrap().path());
    let mut broken = Vec::new();
    for page in pages.filter(|it| it.extension().is_some_and(|it| it == "md")) {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|it| it.split_once(')').unwrap().0);
        for link in links.filter(|it| !it.contains("://")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let text = fs::read_to_string(&target).unwrap_or_default();
            let mut headings = text.lines().filter_map(|it| it.strip_prefix('#'));
            let has_anchor = headings.any(|it| anchor(it.trim_start_matches('#')) == wanted);
            if !target.exists() || !(wanted.is_empty() || has_anchor) {
                broken.push(format!("{link} in {}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
