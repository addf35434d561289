//! `memanalyze report TRACE -o DIR`.

use std::path::Path;

use anyhow::bail;

use crate::cli::Only;
use crate::findings::dossier::Dossier;
use crate::findings::{Question, Summary, Symbols};
use crate::render::report;
use crate::render::svg::Charts;

const BARS: usize = 10;

pub fn report(path: &Path, folder: &Path, only: &Only) -> anyhow::Result<()> {
    let trace = super::open(path, only.pid)?;
    let question = Question { pid: only.pid, pool: only.pool, fold_imports: true };
    let files = super::waiting("drawing", || {
        let (summary, symbols) = (Summary::of(&trace, question), Symbols::of(&trace));
        let dossier = Dossier::of(&trace, &summary, &symbols, question);
        let mut files = Charts::all(&dossier, BARS)?.files;
        let (page, markdown) =
            (report::page(&dossier, &files)?, report::markdown(&dossier, &files));
        files.splice(..0, [("index.html", page), ("report.md", markdown)]);
        anyhow::Ok(files)
    })?;
    // The folder may be any, and such a file someone's own.
    for (name, _) in &files[..2] {
        let existing = std::fs::read(folder.join(name))
            .map(|text| String::from_utf8_lossy(&text).contains(report::MARK));
        if existing.is_ok_and(|is_ours| !is_ours) {
            bail!(
                "{:?} is no report of memshim's, and is left as it is\nhelp: give -o another folder",
                folder.join(name)
            );
        }
    }
    super::write_files(folder, &files)?;
    Charts::NAMES.iter().filter(|name| files.iter().all(|(own, _)| own != *name)).for_each(
        |stale| {
            let path = folder.join(stale);
            if std::fs::read_to_string(&path).is_ok_and(|text| text.contains(report::MARK)) {
                _ = std::fs::remove_file(path);
            }
        },
    );
    Ok(())
}
