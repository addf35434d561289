//! `memanalyze watch TRACE`.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use memshim_trace::model::{State, Trace};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::findings::resident::tree::Tree;
use crate::findings::{Question, Summary, growing};
use crate::render::watch::Screen;

const PERIOD: Duration = Duration::from_secs(1);

fn screen(trace: &Trace) -> Screen {
    let summary = Summary::of(trace, Question { fold_imports: true, ..Question::default() });
    Screen::of(&summary, &Tree::of(trace), &growing::of(trace, 20))
}

pub fn watch(path: &Path) -> anyhow::Result<()> {
    if !io::stdout().is_terminal() {
        bail!(
            "watch needs a terminal\nhelp: `memanalyze {}` prints the summary of a running job once",
            path.display()
        );
    }
    let mut shown = screen(&super::open(path, None)?);
    let ((sender, screens), path) = (mpsc::sync_channel(0), path.to_owned());
    std::thread::spawn(move || {
        let mut pause = PERIOD;
        loop {
            std::thread::sleep(pause);
            let began = Instant::now();
            let trace = memshim_recorder::open(&path, &|_| {});
            let is_over =
                trace.as_ref().is_ok_and(|trace| matches!(trace.state, State::Finished(_)));
            let next =
                trace.map(|trace| screen(&trace)).map_err(|error| format!("{path:?} {error}"));
            // The job needs the machine more than we do.
            pause = PERIOD.max(4 * began.elapsed());
            if sender.send(next).is_err() || is_over {
                break;
            }
        }
    });

    let is_stopped = Arc::new(AtomicBool::new(false));
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, is_stopped.clone())?;
    }
    let mut terminal = ratatui::try_init().context("cannot take over the terminal")?;
    let mut follow = || -> io::Result<()> {
        while !is_stopped.load(Ordering::Relaxed) {
            match screens.try_recv() {
                Ok(Ok(next)) => shown = next,
                Ok(Err(trouble)) => shown.trouble = Some(trouble),
                Err(_) => {}
            }
            terminal.draw(|frame| shown.draw(frame))?;
            if event::poll(PERIOD / 5)?
                && let Event::Key(key) = event::read()?
            {
                let is_interrupt =
                    key.code == KeyCode::Char('c') && key.modifiers.contains(KeyModifiers::CONTROL);
                if is_interrupt || matches!(key.code, KeyCode::Char('q') | KeyCode::Esc) {
                    break;
                }
            }
        }
        Ok(())
    };
    let followed = follow();
    _ = ratatui::try_restore();
    followed.context("cannot use the terminal")
}
