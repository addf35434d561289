//! PyTorch's memory snapshot, as `torch.cuda._memory_viz` and pytorch.org/memory_viz read it.
//!
//! A trace has no addresses. Each block gets a made-up one and a segment of its own, so the views of
//! active memory are true, and the view of the allocator's state says nothing.

use std::collections::HashMap;

use memshim_trace::pool::Pool;
use serde::Serialize;

use crate::findings::Place;
use crate::findings::stacks::Stack;
use crate::findings::tensors::window::Window;
use crate::render::{tensor_words, words};

/// Each block and event repeats its stack. So stacks are cut, and beyond so many blocks, the
/// tensors that are there throughout are one block for each stack.
const MOST_FRAMES: usize = 32;
const MOST_BLOCKS: usize = 20_000;

#[derive(Default, Serialize)]
struct Snapshot {
    segments: Vec<Segment>,
    device_traces: Vec<Vec<Event>>,
    #[serde(skip)]
    next_address: u64,
}

#[derive(Serialize)]
struct Segment {
    device: usize,
    address: u64,
    total_size: u64,
    allocated_size: u64,
    active_size: u64,
    requested_size: u64,
    stream: u64,
    segment_type: &'static str,
    segment_pool_id: (u64, u64),
    blocks: Vec<Block>,
}

#[derive(Serialize)]
struct Block {
    address: u64,
    size: u64,
    requested_size: u64,
    state: &'static str,
    frames: Vec<Frame>,
}

#[derive(Serialize)]
struct Event {
    action: &'static str,
    addr: u64,
    size: u64,
    stream: u64,
    frames: Vec<Frame>,
    #[serde(skip)]
    position: u64,
}

#[derive(Serialize)]
struct Frame {
    filename: String,
    line: u32,
    name: String,
}

/// Innermost first. The viewer puts them into its page as they are, so no name may open a tag.
fn frames(place: &Place, leaf: &str) -> Vec<Frame> {
    let text = |text: &str| words::clean(text).replace('<', "‹").replace('>', "›");
    let leaf = Frame { filename: String::new(), line: 0, name: text(leaf) };
    let stack = place
        .stack
        .iter()
        .rev()
        .enumerate()
        .filter(|(at, frame)| *at < MOST_FRAMES / 2 || frame.is_users);
    let stack = stack.take(MOST_FRAMES).map(|(_, frame)| Frame {
        filename: text(&frame.file),
        line: frame.line,
        name: text(&frame.function),
    });
    Some(leaf).filter(|leaf| !leaf.name.is_empty()).into_iter().chain(stack).collect()
}

impl Snapshot {
    fn address(&mut self, pool: Pool, size: u64) -> (usize, u64) {
        let device = usize::from(pool.device.unwrap_or(0));
        self.device_traces.resize_with(self.device_traces.len().max(device + 1), Vec::new);
        let address = self.next_address;
        self.next_address = address.saturating_add(size.max(1));
        (device, address)
    }

    fn keep(&mut self, (device, address): (usize, u64), size: u64, frames: Vec<Frame>) {
        self.segments.push(Segment {
            device,
            address,
            total_size: size,
            allocated_size: size,
            active_size: size,
            requested_size: size,
            stream: 0,
            segment_type: if size > 1 << 20 { "large" } else { "small" },
            segment_pool_id: (0, 0),
            blocks: vec![Block {
                address,
                size,
                requested_size: size,
                state: "active_allocated",
                frames,
            }],
        });
    }

    fn finish(mut self) -> anyhow::Result<Vec<u8>> {
        self.device_traces.resize_with(self.device_traces.len().max(1), Vec::new);
        self.device_traces.iter_mut().for_each(|events| events.sort_by_key(|event| event.position));
        Ok(serde_pickle::to_vec(&self, serde_pickle::SerOptions::new())?)
    }
}

/// The GPUs' tensors if there are any, and else those of the CPU as device 0.
pub fn of_tensors(window: &Window) -> anyhow::Result<Vec<u8>> {
    let has_gpu = window.tensors.iter().any(|stay| stay.pool.device.is_some());
    let (mut snapshot, mut lumps) = (Snapshot::default(), HashMap::<_, (u64, &Place)>::new());
    for stay in window
        .tensors
        .iter()
        .filter(|stay| stay.pool.device.is_some() == has_gpu && stay.storage.bytes > 0)
    {
        let (size, place) = (stay.storage.bytes, &stay.storage.place);
        if stay.born.or(stay.died).is_none() && window.tensors.len() > MOST_BLOCKS {
            let (bytes, _) =
                lumps.entry((stay.pool, std::rc::Rc::as_ptr(place))).or_insert((0, place));
            *bytes = bytes.saturating_add(size);
            continue;
        }
        let (device, addr) = snapshot.address(stay.pool, size);
        let leaf = format!(
            "{} {}",
            place.operator.as_deref().unwrap_or_default(),
            tensor_words::tensor(&stay.storage)
        );
        let stack = || frames(place, leaf.trim_start());
        let events =
            [("alloc", stay.born), ("free_requested", stay.died), ("free_completed", stay.died)];
        for (action, position) in events.into_iter().filter_map(|(action, at)| Some((action, at?)))
        {
            let frames =
                if action == "alloc" || stay.born.is_none() { stack() } else { Vec::new() };
            snapshot.device_traces[device].push(Event {
                action,
                addr,
                size,
                stream: 0,
                frames,
                position,
            });
        }
        if stay.died.is_none() {
            snapshot.keep((device, addr), size, stack());
        }
    }
    for ((pool, _), (size, place)) in lumps {
        let at = snapshot.address(pool, size);
        snapshot.keep(at, size, frames(place, "all older tensors of this stack"));
    }
    snapshot.finish()
}

/// For a job with no tensors: a block for each stack.
pub fn of_stacks(stacks: &[Stack]) -> anyhow::Result<Vec<u8>> {
    let mut snapshot = Snapshot::default();
    for stack in stacks.iter().filter(|stack| stack.amount.bytes > 0) {
        let (size, leaf) = (stack.amount.bytes, super::leaf(stack).unwrap_or_default());
        let at @ (device, addr) = snapshot.address(stack.pool, size);
        let event = Event {
            action: "alloc",
            addr,
            size,
            stream: 0,
            frames: frames(&stack.place, leaf),
            position: 0,
        };
        snapshot.device_traces[device].push(event);
        snapshot.keep(at, size, frames(&stack.place, leaf));
    }
    snapshot.finish()
}
