//! The table of the lines that a pool is made of at one moment.

use memshim_trace::pool::{Amount, Pool};

use crate::document::Column::{Code, Figure, Path};
use crate::document::{Cell, Section, Table, Tone};
use crate::sites::{Contents, Place, SiteNumbers};
use crate::words;
use crate::words::units::counted;

/// What a finding or a table has to know of the summary that it is shown in.
pub struct View<'a> {
    /// The most rows that a table may have.
    pub rows: usize,
    pub has_several_processes: bool,
    pub numbers: &'a SiteNumbers,
    /// The lines that leak in the main process.
    pub leaking: Vec<&'a Place>,
}

impl View<'_> {
    /// The pid, if it is needed to tell processes apart.
    pub fn named(&self, pid: u32) -> Option<u32> {
        self.has_several_processes.then_some(pid)
    }
}

pub struct SiteTable<'a> {
    pub pool: Pool,
    pub contents: &'a Contents,
    pub is_estimated: bool,
    /// A sampled pool has a column of errors in place of its counts of blocks.
    pub is_sampled: bool,
}

impl SiteTable<'_> {
    /// Adds the table to `section`, unless the pool is empty.
    pub fn add_to(&self, section: Section, view: &View<'_>) -> Section {
        if self.contents.total == Amount::ZERO {
            return section;
        }
        let (shown, others, others_amount) = self.contents.split(view.rows);
        let mut rows = Vec::new();
        for row in shown {
            let leaks = view.leaking.iter().any(|leak| leak.line() == row.place.line());
            let [size, blocks] = self.figures(row.amount);
            rows.push([
                Cell::id(view.numbers.get(&row.place) as u64),
                size,
                blocks,
                Cell::line(&row.place, view.numbers),
                words::code(&row.place).into(),
                Cell::from(leaks.then_some("LEAK")).with_tone(Tone::Bad),
            ]);
        }
        let smaller = format!("{} (--top shows more)", counted(others as u64, "smaller site"));
        let imports = "imports (--imports lists them)".to_owned();
        for (amount, what) in [(others_amount, smaller), (self.contents.imports, imports)] {
            if amount != Amount::ZERO {
                let ([size, blocks], none) = (self.figures(amount), Cell::default);
                rows.push([none(), size, blocks, none(), what.into(), none()]);
            }
        }
        let noun = format!("{}s", words::block(self.pool.kind));
        let columns = [
            ("site", Figure),
            ("size", Figure),
            (if self.is_sampled { "error" } else { &noun }, Figure),
            ("where", Path),
            ("", Code),
            ("", Figure),
        ];
        section.table(Table::new(columns, rows))
    }

    fn figures(&self, amount: Amount) -> [Cell; 2] {
        let blocks =
            if self.is_sampled { words::error(amount).into() } else { Cell::count(amount.blocks) };
        [Cell::bytes(amount.bytes, self.is_estimated), blocks]
    }
}
