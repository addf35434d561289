//! The screen of `watch`: a heading, and a panel each for pools, growth, processes and GPUs.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Block, Paragraph, Row, Table};
use unicode_width::UnicodeWidthStr;

use super::units::{size, sparkline};
use super::{cause_words, gpu_words, words};
use crate::findings::Summary;
use crate::findings::growing::Growing;
use crate::findings::resident::tree::Tree;

pub struct Screen {
    heading: [String; 3],
    note: Option<String>,
    panels: Vec<Panel>,
    /// Why the latest reading failed.
    pub trouble: Option<String>,
}

struct Panel {
    title: String,
    /// The names of the columns come first. A column whose name ends in a space holds figures.
    rows: Vec<Vec<String>>,
}

fn panel<const N: usize>(
    title: String,
    names: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Panel {
    let rows = rows.map(|row| row.iter().map(|cell| words::fit(cell, 80)).collect());
    Panel { title, rows: std::iter::once(names.map(String::from).into()).chain(rows).collect() }
}

fn known(bytes: Option<u64>) -> String {
    bytes.map_or("-".into(), size)
}

impl Screen {
    pub fn of(summary: &Summary, tree: &Tree, growing: &[Growing]) -> Self {
        let main = summary.main_process();
        let pools = main.iter().flat_map(|main| &main.pools).map(|pool| {
            let [now, peak] = [pool.live.total.bytes, pool.peak_bytes]
                .map(|bytes| format!("{}{}", words::about(pool.estimated), size(bytes)));
            let name = format!("{}{}", if pool.inside.is_some() { "  " } else { "" }, pool.pool);
            [name, now, peak, sparkline(&pool.over_time(40))]
        });
        let title = main.map_or("Pools".into(), |main| format!("Pools of pid {}", main.pid));
        let pools = panel(title, ["pool", "now ", "peak ", "over the run"], pools);

        let sites = growing.iter().map(|site| {
            let rate =
                format!("+{}{}", words::about(site.estimated), size(site.bytes_per_second as u64));
            [
                rate,
                site.pid.to_string(),
                site.pool.to_string(),
                words::fit_end(&words::line(&site.place), 30),
                words::code(&site.place),
            ]
        });
        let sites = panel("Growing now".into(), ["a second ", "pid ", "pool", "where", ""], sites);

        let mut members: Vec<_> = tree.members.iter().collect();
        members.retain(|member| member.ending.is_none() || member.depth == 0);
        let members = members.into_iter().map(|member| {
            let last = member.samples.last();
            let shares = last.and_then(|sample| sample.shares);
            let name = member.name.clone().unwrap_or_else(|| words::command(&member.command));
            [
                member.pid.to_string(),
                known(last.map(|sample| sample.rss_bytes)),
                known(shares.map(|shares| shares.pss_bytes)),
                known(shares.map(|shares| shares.private_bytes)),
                format!("{}{name}", "  ".repeat(member.depth.min(8))),
            ]
        });
        let members = panel(
            "Processes, as last sampled".into(),
            ["pid ", "RSS ", "PSS ", "private ", ""],
            members,
        );

        let gpus = summary.gpus.iter().map(|gpu| {
            let now = &gpu.end;
            [
                gpu_words::name(gpu),
                size(now.tensors),
                size(now.reserved),
                known(now.used),
                known(now.free),
            ]
        });
        let gpus = panel("GPUs".into(), ["", "tensors ", "reserved ", "used ", "free "], gpus);
        let heading = [
            words::command(&summary.command),
            words::facts(summary),
            cause_words::headline(summary),
        ];
        Self {
            heading: heading.map(|text| words::clean(&text)),
            note: words::warnings(&summary.warnings).into_iter().next(),
            panels: [pools, members]
                .into_iter()
                .chain((!summary.gpus.is_empty()).then_some(gpus))
                .chain([sites])
                .collect(),
            trouble: None,
        }
    }

    pub fn draw(&self, frame: &mut Frame<'_>) {
        let [command, facts, verdict] = &self.heading;
        let note = self
            .trouble
            .as_ref()
            .or(self.note.as_ref())
            .map(|note| words::clean(&note.replace('\n', "; ")));
        let mut lines = vec![
            Line::from(command.as_str()).bold(),
            facts.as_str().into(),
            Line::from(verdict.as_str()).bold(),
        ];
        lines.extend(note.map(Line::from));
        // The last panel takes what is left, and the others at most a third each.
        let third = (frame.area().height / 3).max(4);
        let heights = self
            .panels
            .iter()
            .map(|panel| Constraint::Max(third.min(panel.rows.len().min(99) as u16 + 2)));
        let heights =
            heights.take(self.panels.len() - 1).chain([Constraint::Min(4), Constraint::Length(1)]);
        let areas =
            Layout::vertical([Constraint::Length(lines.len() as u16)].into_iter().chain(heights))
                .split(frame.area());
        frame.render_widget(Paragraph::new(lines), areas[0]);
        for (panel, area) in self.panels.iter().zip(&areas[1..]) {
            frame.render_widget(panel.table(area.height), *area);
        }
        frame.render_widget(Line::from("q quits; the job goes on").dim(), areas[areas.len() - 1]);
    }
}

impl Panel {
    fn table(&self, height: u16) -> Table<'_> {
        let names = &self.rows[0];
        let widths = (0..names.len()).map(|at| {
            match self.rows.iter().map(|row| row[at].trim_end().width()).max().unwrap_or(0) as u16 {
                _ if at + 1 == names.len() && !names[at].ends_with(' ') => Constraint::Fill(1),
                widest => Constraint::Length(widest),
            }
        });
        let mut rows = self.rows.iter().map(|row| {
            Row::new(row.iter().zip(names).map(|(cell, name)| match name.ends_with(' ') {
                true => Line::from(cell.trim_end()).right_aligned(),
                false => Line::from(cell.as_str()),
            }))
        });
        let mut border = Block::bordered().title(format!(" {} ", self.title));
        if let Some(more @ 1..) = (self.rows.len() + 2).checked_sub(height.into()) {
            border = border.title_bottom(format!(" and {more} more "));
        }
        let heading = rows.next().unwrap_or_default().dim();
        Table::new(rows, widths).header(heading).column_spacing(2).block(border)
    }
}
