//! What is a pool made of at one moment?

use std::cmp::Reverse;
use std::collections::HashMap;

use memshim_trace::context::ContextId;
use memshim_trace::pool::Amount;

use super::{Place, SiteKey, Sites};

/// `rows` and `imports` add up to `total`.
#[derive(Clone, Default)]
pub struct Contents {
    pub total: Amount,
    /// One for each site, largest first.
    pub rows: Vec<Row>,
    /// What imports allocated, if that was folded out of the rows.
    pub imports: Amount,
}

#[derive(Clone)]
pub struct Row {
    pub amount: Amount,
    /// The site, with the stack that has most of its bytes.
    pub place: Place,
}

impl Contents {
    pub fn of(sites: &Sites<'_>, contexts: &[(ContextId, Amount)], fold_imports: bool) -> Self {
        let mut contents = Self::default();
        let mut groups = HashMap::<SiteKey, (Amount, (Amount, ContextId))>::new();
        for &(context, amount) in contexts {
            contents.total += amount;
            let origin = sites.origin(context);
            if fold_imports && origin.importing {
                contents.imports += amount;
                continue;
            }
            let (sum, largest) = groups.entry(origin.key()).or_default();
            *sum += amount;
            *largest = (*largest).max((amount, context));
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_by_key(|(sum, (_, context))| (Reverse(*sum), *context));
        let row = |(amount, (_, context))| Row { amount, place: sites.place(context) };
        Self { rows: groups.into_iter().map(row).collect(), ..contents }
    }

    /// The first `count` rows, and the number and sum of the others.
    pub fn split(&self, count: usize) -> (&[Row], usize, Amount) {
        let (first, others) = self.rows.split_at(count.min(self.rows.len()));
        (first, others.len(), others.iter().map(|row| row.amount).sum())
    }
}
