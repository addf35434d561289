//! The job's side of the ring.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Ring, State, Word, codec};
use crate::arch;
use crate::event::Event;

/// The chunk that one thread is filling.
pub struct Lane<'a, W = AtomicU64> {
    state: Option<&'a W>,
    /// What was last stored in `state`.
    published: u64,
    room: &'a [W],
}

/// The outcome of [`Lane::advance`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advance {
    Claimed,
    /// Another quarter of the ring is used up: time to wake the recorder.
    QuarterUsed,
    /// No chunk is free.
    RingFull,
}

impl<W> Default for Lane<'_, W> {
    fn default() -> Self {
        Self { state: None, published: 0, room: &[] }
    }
}

impl<'a, W: Word> Lane<'a, W> {
    /// Publishes `event`, or returns false if the lane must [`advance`](Self::advance) first.
    #[inline(always)]
    pub fn write(&mut self, stamp: u64, event: Event<'_>) -> bool {
        codec::encode(
            stamp,
            event,
            #[inline(always)]
            |words| self.publish(words),
        )
    }

    /// As [`Self::write`], without a stamp. The caller must know that no other thread's event can
    /// come between this event and the lane's last. It also returns false if the event needs a
    /// stamp.
    #[inline(always)]
    pub fn write_next(&mut self, event: Event<'_>) -> bool {
        codec::encode_next(
            event,
            #[inline(always)]
            |words| self.publish(words),
        ) == Some(true)
    }

    #[inline(always)]
    fn publish(&mut self, words: &[u64]) -> bool {
        let (Some(state), Some((slots, rest))) =
            (self.state, self.room.split_at_checked(words.len()))
        else {
            return false;
        };
        for (slot, word) in slots.iter().zip(words) {
            slot.store(*word, Relaxed);
        }
        self.room = rest;
        // The job never reads these cache lines again, so they should not evict the job's own data.
        arch::prefetch_once(rest.as_ptr().cast::<u8>().wrapping_add(192));
        self.published += words.len() as u64;
        // Pairs with the reader's first load of the state.
        state.store(self.published, Release);
        true
    }

    /// Seals this lane's chunk and claims a free one.
    pub fn advance(&mut self, ring: &Ring<'a, W>) -> Advance {
        if let Some(state) = self.state.take() {
            state.store(self.published | State::SEALED, Release);
        }
        let chunks = ring.geometry.chunks;
        let first = ring.claims.fetch_add(1, Relaxed) as usize;
        for ticket in first..first + chunks {
            let state = ring.state(ticket % chunks);
            let seen = State(state.load(Relaxed));
            // Acquire pairs with the store that freed the chunk: the recorder has read it all.
            if !seen.is_free() || !state.replace_if(seen.0, seen.0 | State::OPEN, Acquire) {
                continue;
            }
            // A reader that sees any word we write from here on must also see the new generation.
            W::fence(Release);
            if ticket > first {
                ring.claims.fetch_add((ticket - first) as u64, Relaxed);
            }
            let room = ring.chunk(ticket % chunks);
            *self = Self { state: Some(state), published: seen.0 | State::OPEN, room };
            let quarter = chunks.div_ceil(4);
            let crossed = first / quarter != (ticket + 1) / quarter;
            return if crossed { Advance::QuarterUsed } else { Advance::Claimed };
        }
        Advance::RingFull
    }
}
