//! Something limits what the figures mean: a part of the run was lost, estimated or not seen.

use schemars::JsonSchema;
use serde::Serialize;

use super::{Kind, Severity};
use crate::document::{Document, Section};
use crate::resident::ending::Ending;
use crate::site_table::View;
use crate::{Facts, words};

const UNKNOWN_END: &str = "The job did not say how it ended: by a signal, or by an exit that libc \
     did not see. `memanalyze run` would know.";

#[derive(Serialize, JsonSchema)]
pub struct Note {
    pub text: String,
}

impl Kind for Note {
    fn find(facts: &Facts<'_>) -> Vec<Self> {
        let ending = (facts.ending == Some(Ending::Unknown)).then(|| UNKNOWN_END.to_owned());
        let all = ending.into_iter().chain(words::warnings(&facts.warnings));
        all.map(|text| Self { text }).collect()
    }

    fn severity(&self) -> Severity {
        Severity::Warning
    }

    fn headline(&self) -> String {
        self.text.split(". ").next().unwrap_or_default().trim_end_matches('.').into()
    }

    fn describe(&self, _: &View<'_>) -> Document {
        vec![Section::note(&self.text)]
    }

    /// No note is ever left out.
    fn how_many(&self, _: usize) -> (usize, usize) {
        (usize::MAX, usize::MAX)
    }
}
