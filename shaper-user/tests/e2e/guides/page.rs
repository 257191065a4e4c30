//! Finds the steps in a guide's Markdown.
//!
//! | A block of | Holds |
//! |---|---|
//! | `sh` | commands |
//! | `console` | commands after `$ `, each with some of its output |
//! | anything else | a file, whose path ends the sentence before it |

/// The only commands that a guide may give and its test not run.
const NOT_RUN: [&str; 3] = [
    // It needs a terminal, and has tests of its own.
    "shaper top",
    // These would change this machine, or need the user that the .deb makes.
    "apt install rabbitmq-server",
    "chown root:shaper /etc/shaper/policy.toml",
];

pub struct Step {
    /// The heading that it stands under.
    pub section: String,
    /// The command with no `sudo`, or the file's path.
    pub line: String,
    pub kind: Kind,
}

pub enum Kind {
    File { text: String },
    Command { shown_output: String },
}

pub fn steps(page: &str) -> Vec<Step> {
    let parts = Vec::from_iter(page.split("```"));
    let (mut steps, mut section) = (Vec::new(), "");
    for pair in parts.chunks_exact(2) {
        let (prose, (language, text)) = (pair[0], pair[1].split_once('\n').unwrap());
        section = prose.lines().rev().find_map(|it| it.strip_prefix("## ")).unwrap_or(section);
        let mut add = |line: &str, kind| {
            steps.push(Step { section: section.into(), line: without_sudo(line).into(), kind });
        };
        let command = |output: &str| Kind::Command { shown_output: output.into() };
        match language {
            "sh" => text.replace("\\\n", "").lines().for_each(|line| add(line, command(""))),
            "console" => {
                let text = text.strip_prefix("$ ").expect("a console block starts with a command");
                for entry in text.split("\n$ ") {
                    let (line, output) = entry.split_once('\n').unwrap_or((entry, ""));
                    add(line, command(output));
                }
            }
            _ => add(path_at_end(prose), Kind::File { text: text.into() }),
        }
    }
    steps.retain(|step| !NOT_RUN.contains(&step.line.as_str()));
    parts.iter().step_by(2).for_each(|prose| assert_no_command_in(prose));
    steps
}

fn without_sudo(line: &str) -> &str {
    line.strip_prefix("sudo ").unwrap_or(line)
}

fn path_at_end(prose: &str) -> &str {
    let path = prose.trim_end().strip_suffix("`:").and_then(|it| it.rsplit('`').next());
    path.filter(|it| it.starts_with("/etc/")).unwrap_or_else(|| panic!("no path ends: {prose}"))
}

/// A command in a sentence would escape the test.
fn assert_no_command_in(prose: &str) {
    for code in prose.split('`').skip(1).step_by(2).map(without_sudo) {
        let is_allowed = !code.starts_with("shaper ") || NOT_RUN.contains(&code);
        assert!(is_allowed, "put `{code}` into a code block, so that it is run");
    }
}

#[test]
#[should_panic(expected = "put `shaper stats` into a code block")]
fn a_command_in_a_sentence_is_refused() {
    steps("Run `sudo shaper top`, or `sudo shaper stats`.");
}
