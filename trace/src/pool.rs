//! Pools: the places where memory is counted.

use std::fmt;
use std::ops::{Add, AddAssign, Sub, SubAssign};

use serde::{Deserialize, Serialize};

/// The number of bytes that one sampled small block stands for.
pub const SAMPLE_BYTES: u64 = 32 << 10;

/// A kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum PoolKind {
    Heap,
    Mmap,
    CpuTensors,
    CudaReserved,
    CudaTensors,
    /// Tensors in shared memory or in a mapped file.
    MappedTensors,
    /// Host memory that is locked for transfers to a GPU.
    Pinned,
    /// Python's small objects. A block is one sample, and its size what the sample stands for.
    Python,
    /// A pool that a newer memshim added. The model leaves it out.
    Unknown,
}

impl PoolKind {
    pub const ALL: [Self; 8] = [
        Self::Heap,
        Self::Mmap,
        Self::CpuTensors,
        Self::CudaReserved,
        Self::CudaTensors,
        Self::MappedTensors,
        Self::Pinned,
        Self::Python,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Heap => "heap",
            Self::Mmap => "mmap",
            Self::CpuTensors => "cpu-tensors",
            Self::CudaReserved => "cuda-reserved",
            Self::CudaTensors => "cuda-tensors",
            Self::MappedTensors => "mapped-tensors",
            Self::Pinned => "pinned",
            Self::Python => "python",
            Self::Unknown => "unknown",
        }
    }

    pub fn holds_tensors(self) -> bool {
        matches!(self, Self::CpuTensors | Self::CudaTensors | Self::MappedTensors)
    }

    /// The pool of the tensors that are carved out of this pool's blocks.
    pub fn inner(self) -> Option<Self> {
        match self {
            Self::Heap | Self::Mmap => Some(Self::CpuTensors),
            Self::CudaReserved => Some(Self::CudaTensors),
            _ => None,
        }
    }
}

/// A kind of memory on one device, or on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
// The alignment lets a `Pool` be copied as one word, which the fold does at every event.
#[repr(align(4))]
pub struct Pool {
    pub kind: PoolKind,
    /// The CUDA device, numbered as the process numbers it.
    pub device: Option<u8>,
}

impl Pool {
    pub const HEAP: Self = Self::host(PoolKind::Heap);
    pub const MMAP: Self = Self::host(PoolKind::Mmap);
    pub const PYTHON: Self = Self::host(PoolKind::Python);
    pub const CPU_TENSORS: Self = Self::host(PoolKind::CpuTensors);

    pub const fn host(kind: PoolKind) -> Self {
        Self { kind, device: None }
    }

    pub const fn on(kind: PoolKind, device: u8) -> Self {
        Self { kind, device: Some(device) }
    }

    pub fn inner(self) -> Option<Self> {
        self.kind.inner().map(|kind| Self { kind, ..self })
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.device {
            Some(device) => write!(f, "{}:{device}", self.kind.name()),
            None => f.write_str(self.kind.name()),
        }
    }
}

/// Bytes, and the number of blocks that they lie in. Arithmetic saturates, because a damaged
/// trace can hold any number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Amount {
    pub bytes: u64,
    pub blocks: u64,
}

impl Amount {
    pub const ZERO: Self = Self { bytes: 0, blocks: 0 };

    pub fn block(bytes: u64) -> Self {
        Self { bytes, blocks: 1 }
    }

    /// The minimum of the bytes and the minimum of the block counts, taken separately.
    pub fn floor(self, other: Self) -> Self {
        Self { bytes: self.bytes.min(other.bytes), blocks: self.blocks.min(other.blocks) }
    }
}

impl Add for Amount {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_add(other.bytes),
            blocks: self.blocks.saturating_add(other.blocks),
        }
    }
}

impl Sub for Amount {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_sub(other.bytes),
            blocks: self.blocks.saturating_sub(other.blocks),
        }
    }
}

impl AddAssign for Amount {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Amount {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl std::iter::Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}
