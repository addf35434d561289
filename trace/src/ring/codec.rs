//! Events as words. The first word is the stamp above a one-byte tag.
//!
//! The two events of the heap are nine in ten, so they have short forms of their own.

use crate::context::{Context, ContextId, Function, Label, MAX_NAME_BYTES, NameId};
use crate::event::{Event, ThreadToken};
use crate::pool::{Pool, PoolKind};

const HEAP_ALLOCATE: u8 = 1;
const HEAP_RELEASE: u8 = 2;
const ALLOCATE: u8 = 3;
const RELEASE: u8 = 4;
const LIFT: u8 = 5;
const LIFT_RANGE: u8 = 6;
const RESTORE: u8 = 7;
const REALLOCATE: u8 = 8;
const NAME: u8 = 9;
const FRAME: u8 = 10;
const OPERATOR: u8 = 11;
const BACKING: u8 = 12;
const FRAMES_LEFT_OUT: u8 = 13;
const STEP: u8 = 14;
const SCRIPT_END: u8 = 15;
const PASS: u8 = 16;
const NOTE: u8 = 17;

const MAX_NOTE_BYTES: usize = 96;

#[inline]
pub fn stamp_of(first_word: u64) -> u64 {
    first_word >> 8
}

#[inline]
fn pair(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline]
fn halves(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}

#[inline]
fn pack_owner(pool: Pool, context: ContextId) -> u64 {
    let device = pool.device.map_or(0, |device| u32::from(device) + 1);
    pair(device << 8 | pool.kind as u32, context.0)
}

fn unpack_owner(word: u64) -> Option<(Pool, ContextId)> {
    let (pool, context) = halves(word);
    let device = (pool >> 8).checked_sub(1).map(|device| device as u8);
    Some((Pool { kind: kind(u64::from(pool & 0xff))?, device }, ContextId(context)))
}

fn kind(word: u64) -> Option<PoolKind> {
    PoolKind::ALL.get(word as usize).copied()
}

/// Passes the words of `event` to `put`. Inlined into a hook, the match folds away.
#[inline(always)]
pub fn encode<R>(stamp: u64, event: Event<'_>, put: impl FnOnce(&[u64]) -> R) -> R {
    let head = |tag: u8| stamp << 8 | u64::from(tag);
    match event {
        Event::Allocate { pool: Pool::HEAP, address, size, context } if size >> 32 == 0 => {
            put(&[head(HEAP_ALLOCATE), address, pair(size as u32, context.0)])
        }
        Event::Release { kind: PoolKind::Heap, address } => put(&[head(HEAP_RELEASE), address]),
        Event::Allocate { pool, address, size, context } => {
            put(&[head(ALLOCATE), address, size, pack_owner(pool, context)])
        }
        Event::Release { kind, address } => put(&[head(RELEASE), address, kind as u64]),
        Event::Lift { kind, address, thread } => put(&[head(LIFT), address, kind as u64, thread.0]),
        Event::LiftRange { kind, address, size, thread } => {
            put(&[head(LIFT_RANGE), address, size, kind as u64, thread.0])
        }
        Event::Restore { thread } => put(&[head(RESTORE), thread.0]),
        Event::Reallocate { pool, address, size, context, thread } => {
            put(&[head(REALLOCATE), address, size, pack_owner(pool, context), thread.0])
        }
        Event::Name(name) => {
            put_bytes(head(NAME), &name[name.len().saturating_sub(MAX_NAME_BYTES)..], put)
        }
        Event::Context(Context { parent, label }) => match label {
            Label::Frame { function: Function { file, name, qualified_name }, line } => put(&[
                head(FRAME),
                pair(parent.0, line),
                pair(name.0, qualified_name.0),
                u64::from(file.0),
            ]),
            Label::Operator(name) => put(&[head(OPERATOR), pair(parent.0, name.0)]),
            Label::Backing => put(&[head(BACKING), u64::from(parent.0)]),
            Label::FramesLeftOut => put(&[head(FRAMES_LEFT_OUT), u64::from(parent.0)]),
        },
        Event::Step => put(&[head(STEP)]),
        Event::ScriptEnd => put(&[head(SCRIPT_END)]),
        Event::Pass => put(&[head(PASS)]),
        Event::Note(note) => {
            let mut buffer = [0; MAX_NOTE_BYTES];
            put_bytes(head(NOTE), postcard::to_slice(&note, &mut buffer).unwrap_or_default(), put)
        }
    }
}

fn put_bytes<R>(head: u64, bytes: &[u8], put: impl FnOnce(&[u64]) -> R) -> R {
    let mut words = [0; 2 + MAX_NAME_BYTES / 8];
    words[..2].copy_from_slice(&[head, bytes.len() as u64]);
    bytemuck::cast_slice_mut(&mut words[2..])[..bytes.len()].copy_from_slice(bytes);
    put(&words[..2 + bytes.len().div_ceil(8)])
}

/// Passes the event at the start of `words` to `take` and returns its length, or `None` if they
/// hold no event. The heap's events each get their own inlined copy of `take`, and so stay in
/// registers: building them in memory first cost the recorder a quarter of its time.
#[inline(always)]
pub fn decode(words: &[u64], mut take: impl FnMut(Event<'_>)) -> Option<usize> {
    let (head, body) = words.split_first()?;
    match (*head as u8, body) {
        (HEAP_ALLOCATE, &[address, packed, ..]) => {
            let (size, context) = halves(packed);
            let (size, context) = (u64::from(size), ContextId(context));
            take(Event::Allocate { pool: Pool::HEAP, address, size, context });
            Some(3)
        }
        (HEAP_RELEASE, &[address, ..]) => {
            take(Event::Release { kind: PoolKind::Heap, address });
            Some(2)
        }
        (tag, body) => {
            let (event, length) = decode_rare(tag, body)?;
            take(event);
            Some(length)
        }
    }
}

fn decode_rare(tag: u8, body: &[u64]) -> Option<(Event<'_>, usize)> {
    let context = |parent: u32, label| Event::Context(Context { parent: ContextId(parent), label });
    Some(match (tag, body) {
        (ALLOCATE, &[address, size, owner, ..]) => {
            let (pool, context) = unpack_owner(owner)?;
            (Event::Allocate { pool, address, size, context }, 4)
        }
        (RELEASE, &[address, pool, ..]) => (Event::Release { kind: kind(pool)?, address }, 3),
        (LIFT, &[address, pool, thread, ..]) => {
            (Event::Lift { kind: kind(pool)?, address, thread: ThreadToken(thread) }, 4)
        }
        (LIFT_RANGE, &[address, size, pool, thread, ..]) => {
            (Event::LiftRange { kind: kind(pool)?, address, size, thread: ThreadToken(thread) }, 5)
        }
        (RESTORE, &[thread, ..]) => (Event::Restore { thread: ThreadToken(thread) }, 2),
        (REALLOCATE, &[address, size, owner, thread, ..]) => {
            let (pool, context) = unpack_owner(owner)?;
            (Event::Reallocate { pool, address, size, context, thread: ThreadToken(thread) }, 5)
        }
        (NAME | NOTE, [length, rest @ ..]) => {
            let bytes = bytemuck::cast_slice(rest).get(..*length as usize)?;
            let event = if tag == NAME {
                Event::Name(bytes)
            } else {
                Event::Note(postcard::from_bytes(bytes).ok()?)
            };
            (event, 2 + bytes.len().div_ceil(8))
        }
        (FRAME, &[place, names, file, ..]) => {
            let ((parent, line), (name, qualified_name)) = (halves(place), halves(names));
            let [file, name, qualified_name] = [file as u32, name, qualified_name].map(NameId);
            (
                context(
                    parent,
                    Label::Frame { function: Function { file, name, qualified_name }, line },
                ),
                4,
            )
        }
        (OPERATOR, &[packed, ..]) => {
            let (parent, name) = halves(packed);
            (context(parent, Label::Operator(NameId(name))), 2)
        }
        (BACKING, &[parent, ..]) => (context(parent as u32, Label::Backing), 2),
        (FRAMES_LEFT_OUT, &[parent, ..]) => (context(parent as u32, Label::FramesLeftOut), 2),
        (STEP, _) => (Event::Step, 1),
        (SCRIPT_END, _) => (Event::ScriptEnd, 1),
        (PASS, _) => (Event::Pass, 1),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::Note;
    use crate::gpu::{Failure, Request};

    fn words(event: Event<'_>) -> Vec<u64> {
        encode(77, event, <[u64]>::to_vec)
    }

    #[test]
    fn every_event_comes_back_as_written() {
        let (address, context, thread) = (0x7f00_1234_5678, ContextId(9), ThreadToken(u64::MAX));
        let gpu = Pool { kind: PoolKind::CudaTensors, device: Some(255) };
        let function = Function { file: NameId(1), name: NameId(2), qualified_name: NameId(3) };
        let labels = [
            Label::Frame { function, line: 4 },
            Label::Operator(NameId(5)),
            Label::Backing,
            Label::FramesLeftOut,
        ];
        let events = [
            Event::Allocate { pool: Pool::HEAP, address, size: u64::from(u32::MAX), context },
            Event::Allocate { pool: Pool::HEAP, address, size: 1 << 32, context },
            Event::Allocate { pool: gpu, address, size: 512, context },
            Event::Release { kind: PoolKind::Heap, address },
            Event::Release { kind: PoolKind::CpuTensors, address },
            Event::Lift { kind: PoolKind::Heap, address, thread },
            Event::LiftRange { kind: PoolKind::Mmap, address, size: 1 << 40, thread },
            Event::Restore { thread },
            Event::Reallocate { pool: Pool::MMAP, address, size: 3, context, thread },
            Event::Name(b""),
            Event::Name(b"nine byte"),
            Event::Step,
            Event::ScriptEnd,
            Event::Pass,
            Event::Note(Note::OutOfMemory(Failure {
                request: Request { device: 255, size: u64::MAX, context: ContextId(u32::MAX) },
                driver_refused: true,
                expandable: true,
                free_and_total: Some((u64::MAX, u64::MAX)),
            })),
        ];
        let contexts = labels.map(|label| Event::Context(Context { parent: context, label }));
        for event in events.into_iter().chain(contexts) {
            let words = words(event);
            assert_eq!(stamp_of(words[0]), 77);
            assert_eq!(decode(&words, |read| assert_eq!(read, event)), Some(words.len()));
            assert_eq!(decode(&words[..words.len() - 1], |_| ()), None, "{event:?} cut short");
        }
    }

    #[test]
    fn a_long_name_keeps_its_end() {
        let name = [vec![b'a'; 5000], b"/train.py".to_vec()].concat();
        let words = words(Event::Name(&name));
        let end = Event::Name(&name[name.len() - MAX_NAME_BYTES..]);
        assert_eq!(decode(&words, |read| assert_eq!(read, end)), Some(words.len()));
    }
}
