//! Which part of a trace the user has asked about.

use memshim_trace::pool::PoolKind;

#[derive(Clone, Copy, Default)]
pub struct Filter {
    pub pid: Option<u32>,
    pub pool: Option<PoolKind>,
    /// Whether everything that imports allocate is folded into one row.
    pub fold_imports: bool,
    /// The most rows that a list in the JSON may have.
    pub top: Option<usize>,
}

impl Filter {
    pub fn has_pid(&self, pid: u32) -> bool {
        self.pid.is_none_or(|asked| asked == pid)
    }

    pub fn has_pool(&self, kind: PoolKind) -> bool {
        self.pool.is_none_or(|asked| asked == kind)
    }

    pub fn max_rows(&self) -> usize {
        self.top.unwrap_or(usize::MAX)
    }
}
