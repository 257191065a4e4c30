//! The screen of `top`.

use ratatui::{
    Frame,
    layout::{
        Constraint::{self, Fill, Length, Percentage},
        Layout, Rect,
    },
    style::{Color, Style},
    symbols::Marker,
    text::{Line, Span},
    widgets::{Axis, Block, Borders, Chart, Dataset, GraphType, Row, Table, TableState},
};
use shaper_engine::{
    report::{
        live::{LivePool, LiveRule, Screen},
        quality::Tcp,
    },
    text::{Printable, scaled},
};

use super::state::{HISTORY, Pane, Prompt, State};
use crate::cli::{flows::level, quality, quota::amount, stats::remarks};

const HIDDEN: Constraint = Length(0);
const KEYS: &str = "q quit  ↑↓ select  ⏎ flows  tab pane  s sort  / filter  p pause  r rate";

pub fn all(frame: &mut Frame, state: &State) {
    let Some(screen) = &state.screen else { return };
    let rules_height =
        Length((state.rules().0.len() as u16).saturating_add(2).min(frame.area().height / 3));
    let [head, chart_area, rules_area, pane_area, foot] =
        Layout::vertical([Length(1), Percentage(28), rules_height, Fill(1), Length(1)])
            .areas(frame.area());
    let names = screen.interfaces.join(" ");
    let note = state.trouble.as_deref().unwrap_or(if state.paused { "paused" } else { "" });
    frame.render_widget(
        Line::from(safe(&format!("shaper on {names}  {note}"))).style(Style::new().bold()),
        head,
    );
    chart(frame, chart_area, state);
    rules(frame, rules_area, state, screen);
    pane(frame, pane_area, state, screen);
    let line = match &state.prompt {
        Some(Prompt::Filter) => format!("filter: {}_", state.focus.filter),
        Some(Prompt::Rate { rule, is_subscriber, text }) => {
            format!("{} of {rule}: {text}_", if *is_subscriber { "download" } else { "rate" })
        }
        None if state.said.is_empty() => KEYS.into(),
        None => state.said.clone(),
    };
    frame.render_widget(Line::from(safe(&line)), foot);
}

fn safe(text: &str) -> String {
    Printable(text).to_string()
}

fn titled<'a>(title: impl Into<Line<'a>>) -> Block<'a> {
    Block::new().borders(Borders::TOP).title(title)
}

fn table<'a, const N: usize>(
    title: String,
    columns: [(&'a str, Constraint); N],
    rows: impl Iterator<Item = [String; N]>,
) -> Table<'a> {
    let shown = Vec::from_iter((0..N).filter(|at| columns[*at].1 != HIDDEN));
    let rows = rows.map(|cells| Row::new(shown.iter().map(|at| safe(&cells[*at]))));
    let header = Row::new(shown.iter().map(|at| columns[*at].0)).style(Style::new().bold());
    let widths = shown.iter().map(|at| columns[*at].1);
    Table::new(rows, widths).header(header).block(titled(safe(&title)))
}

/// The columns of TCP take room only while there is any.
fn tcp_width<'a>(mut all: impl Iterator<Item = &'a Tcp>) -> Constraint {
    if all.any(|it| it.rtt.has_samples()) { Length(7) } else { HIDDEN }
}

/// The two lines differ in their marks too, for terminals with no colour.
fn chart(frame: &mut Frame, area: Rect, state: &State) {
    let first = HISTORY - state.history.len();
    let points = [0, 1].map(|verdict| {
        Vec::from_iter((first..).zip(&state.history).map(|(x, rates)| (x as f64, rates[verdict])))
    });
    let top = state.history.iter().flatten().fold(1000.0, |top: f64, rate| top.max(*rate));
    let styles = [Color::Green, Color::Red]
        .map(|colour| if state.in_colour { Style::new().fg(colour) } else { Style::new() });
    let lines = [(1, Marker::Dot), (0, Marker::Braille)].map(|(verdict, marker)| {
        Dataset::default()
            .data(&points[verdict])
            .marker(marker)
            .graph_type(GraphType::Line)
            .style(styles[verdict])
    });
    let [passed, dropped] =
        state.history.back().copied().unwrap_or_default().map(|rate| scaled(rate, "bit/s"));
    let legend = vec![
        Span::styled(format!("⠒⠒ passed {passed}  "), styles[0]),
        Span::styled(format!("•• dropped {dropped} "), styles[1]),
    ];
    let chart = Chart::new(lines.into())
        .block(titled(legend))
        .x_axis(Axis::default().bounds([0.0, (HISTORY - 1) as f64]));
    frame.render_widget(
        chart.y_axis(Axis::default().bounds([0.0, top]).labels(["0".into(), scaled(top, "bit/s")])),
        area,
    );
}

fn rules(frame: &mut Frame, area: Rect, state: &State, screen: &Screen) {
    let (rules, selected) = state.rules();
    let first = (selected + 3).saturating_sub(area.height.into()).min(selected);
    let rows = rules.iter().skip(first).take(area.height.into());
    let rows = rows.map(|LiveRule { action, bit_rates, stats, tcp }| {
        let [passing, dropping] = bit_rates.map(|rate| scaled(rate, "bit/s"));
        let rate = stats.directions.iter().find_map(|it| it.rate);
        let limit = rate.map_or_else(|| action.to_string(), |rate| rate.to_string());
        let [near, far, resent] = quality::cells(tcp);
        [
            stats.name.clone(),
            stats.circuit.clone().unwrap_or_default(),
            limit,
            passing,
            dropping,
            near,
            far,
            resent,
            remarks(&stats.total),
        ]
    });
    let filter = if state.focus.filter.is_empty() {
        String::new()
    } else {
        format!(", with `{}`", state.focus.filter)
    };
    let title = format!("Rules, by {}{filter} ", format!("{:?}", state.focus.order).to_lowercase());
    // The names of pods are long, and differ at their ends.
    let name_share = if screen.has_containers { 4 } else { 1 };
    let of_tcp = tcp_width(rules.iter().map(|it| &it.tcp));
    let columns = [
        ("RULE", Fill(name_share)),
        (
            "CIRCUIT",
            if rules.iter().any(|it| it.stats.circuit.is_some()) { Fill(2) } else { HIDDEN },
        ),
        ("LIMIT", Length(11)),
        ("PASSING", Length(11)),
        ("DROPPING", Length(11)),
        ("NEAR", of_tcp),
        ("FAR", of_tcp),
        ("RESENT", of_tcp),
        ("DROPS", Fill(2)),
    ];
    let table = table(title, columns, rows)
        .row_highlight_style(Style::new().reversed())
        .highlight_symbol("> ");
    frame.render_stateful_widget(
        table,
        area,
        &mut TableState::new().with_selected(selected - first),
    );
}

fn pane(frame: &mut Frame, area: Rect, state: &State, screen: &Screen) {
    let (bytes, gauge) = (|bytes: u64| scaled(bytes as f64, "B"), Length(15));
    let of_tcp = tcp_width(screen.pools.iter().map(|it| &it.tcp));
    let table = match state.pane {
        Pane::Flows => table(
            state.focus.opened.as_ref().map_or("Heaviest flows ".into(), |rule| {
                format!("Flows of {rule}; esc shows all ")
            }),
            [
                ("RULE", Fill(1)),
                ("FLOW", Fill(4)),
                ("PASSED", Length(7)),
                ("DROPPED", Length(7)),
                ("LEVEL", gauge),
            ],
            state.flows().into_iter().map(|it| {
                [
                    it.rule.clone(),
                    it.key.to_string(),
                    bytes(it.passed.bytes),
                    bytes(it.dropped.bytes),
                    level(it.level),
                ]
            }),
        ),
        Pane::Pools => table(
            match screen.idle_pools {
                0 => "Pools ".into(),
                idle => format!("Pools, and {idle} that are idle "),
            },
            [
                ("POOL", Fill(1)),
                ("DIRECTION", Length(9)),
                ("RATE", Length(11)),
                ("SHARE", Length(11)),
                ("NEAR", of_tcp),
                ("FAR", of_tcp),
                ("RESENT", of_tcp),
                ("SHEDS", Length(5)),
                ("CAUSE", Length(8)),
                ("LOAD", gauge),
            ],
            screen.pools.iter().map(|LivePool { side, tcp }| {
                let (it, [near, far, resent]) = (&side.stats, quality::cells(tcp));
                [
                    it.label(),
                    it.way().into(),
                    it.rate_here().map_or(it.rate_text(), |it| it.to_string()),
                    it.share_text(),
                    near,
                    far,
                    resent,
                    format!("> {:.0}", it.threshold),
                    it.cause.clone().unwrap_or_default(),
                    level(side.load.min(1.0)),
                ]
            }),
        ),
        Pane::Quotas => table(
            "Quotas ".into(),
            [
                ("RULE", Fill(1)),
                ("KEY", Fill(2)),
                ("ALLOWANCE", Length(13)),
                ("REMAINING", Length(13)),
                ("USED", gauge),
            ],
            screen.quotas.iter().map(|it| {
                [
                    it.rule.clone(),
                    it.key.to_string(),
                    amount(it, it.allowance),
                    amount(it, it.remaining),
                    level(it.share_used().min(1.0)),
                ]
            }),
        ),
    };
    frame.render_widget(table, area);
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use ratatui::{Terminal, backend::TestBackend, crossterm::event::KeyCode};
    use shaper_common::abi::time::TICKS_PER_SECOND;
    use shaper_engine::{
        report::live::Baseline,
        simulate::{Simulation, offline_view},
    };
    use shaper_policy::{fixtures::policy, model::calendar::Moment};

    use super::*;

    fn state() -> State {
        let rules = "[[pool]]\nname = 'uplink'\nrate = '1gbit'\n[[rule]]\nname = 'ssh'\nport = 22\naction = 'pass'
                     [[rule]]\nname = \"dns\\u001b\"\nper = 'src'\nrate = '100pps'\npool = 'uplink'";
        let view = offline_view(Arc::new(policy(rules)), None, Default::default()).unwrap();
        let (mut state, baseline) = (State::new(false), Baseline::read(&view, 0));
        Simulation::new(&view, &[]).replay(shaper_lab::capture::sample().as_slice()).unwrap();
        let now = Moment { ticks: 2 * TICKS_PER_SECOND, wall: Default::default() };
        state.take(Ok(baseline.compare(&view, &state.focus, now).unwrap()));
        state
    }

    fn screen(state: &State, width: u16, height: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| all(frame, state)).unwrap();
        assert!(terminal.backend().buffer().content.iter().all(|cell| cell.fg == Color::Reset));
        terminal.backend().to_string()
    }

    #[test]
    fn screens_are_as_they_were() {
        let mut state = state();
        let mut screens = screen(&state, 80, 24);
        for key in [KeyCode::Char('s'), KeyCode::Tab, KeyCode::Char('r'), KeyCode::Char('5')] {
            state.press(key.into());
        }
        screens += &screen(&state, 80, 16);
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/src/cli/top/screens.txt");
        if std::env::var_os("UPDATE").is_some() {
            std::fs::write(path, &screens).unwrap();
        }
        assert_eq!(
            screens,
            std::fs::read_to_string(path).unwrap(),
            "if this is intended, run it with UPDATE=1"
        );
        assert_eq!(
            [(1, 1), (20, 5), (300, 90)]
                .map(|(width, height)| screen(&state, width, height).lines().count()),
            [1, 5, 90]
        );
    }
}
