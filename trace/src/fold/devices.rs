//! The books of each device: how its tensors lie in torch's segments.
//!
//! Each segment counts the tensors that touch it. That tells cached memory, which `empty_cache`
//! could give back, from fragmented memory, which it could not.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Block;
use crate::gpu::{Books, Failure, GpuRecord, OutOfMemory, Piece, Segment};
use crate::pool::PoolKind;

/// A post-mortem keeps the layout of this many segments, and this many pieces in all.
const MOST_SEGMENTS: usize = 40;
const MOST_PIECES: usize = 4096;

#[derive(Default)]
pub struct Devices {
    devices: BTreeMap<u8, Device>,
}

#[derive(Default)]
struct Device {
    now: Books,
    peak: Books,
    changed: bool,
    reserved_changed_ns: u64,
    /// By address: the size, and the tensors that touch it.
    segments: BTreeMap<u64, (u64, u64)>,
}

impl Devices {
    pub fn inherit_peak(&mut self, device: u8, peak: Books) {
        self.devices.entry(device).or_default().peak = peak;
    }

    /// Counts a block of a device in or out. `is_segment` if torch's allocator took it.
    pub fn count(
        &mut self,
        address: u64,
        block: Block,
        is_segment: bool,
        added: bool,
        now_ns: u64,
    ) {
        let Some(device) = block.pool.device else { return };
        let Device { now, peak, changed, reserved_changed_ns, segments } =
            self.devices.entry(device).or_default();
        let shift = |figure: &mut u64, by: u64| {
            *figure = if added { figure.saturating_add(by) } else { figure.saturating_sub(by) };
        };
        if block.pool.kind == PoolKind::CudaTensors {
            shift(&mut now.tensor_bytes, block.size);
            let below_end = segments.range_mut(..address.saturating_add(block.size)).rev();
            for (_, (size, tensors)) in
                below_end.take_while(|(start, (size, _))| start.saturating_add(*size) > address)
            {
                if *tensors == u64::from(!added) {
                    shift(&mut now.busy_segment_bytes, *size);
                }
                shift(tensors, 1);
            }
        } else {
            shift(&mut now.reserved_bytes, block.size);
            *reserved_changed_ns = now_ns;
            if is_segment {
                shift(&mut now.segment_bytes, block.size);
                if added {
                    segments.insert(address, (block.size, 0));
                } else if let Some((size, 1..)) = segments.remove(&address) {
                    shift(&mut now.busy_segment_bytes, size);
                }
            }
        }
        (now.at_ns, *changed) = (now_ns, true);
        if (now.reserved_bytes, now.tensor_bytes) > (peak.reserved_bytes, peak.tensor_bytes) {
            *peak = *now;
        }
    }

    /// A device's reserved bytes, and since when it has had that many.
    pub fn reserved(&self, device: u8) -> (u64, u64) {
        self.devices
            .get(&device)
            .map_or((0, 0), |device| (device.now.reserved_bytes, device.reserved_changed_ns))
    }

    /// The books that have changed since the last call.
    pub fn changes(&mut self) -> impl Iterator<Item = GpuRecord> {
        self.devices.iter_mut().filter_map(|(number, device)| {
            std::mem::take(&mut device.changed).then_some(GpuRecord::Books {
                device: *number,
                peak: device.peak,
                now: device.now,
            })
        })
    }

    /// `tensors` are the live ones of the failure's device.
    pub fn post_mortem(
        &mut self,
        failure: Failure,
        mut tensors: Vec<(u64, Block)>,
        now_ns: u64,
    ) -> OutOfMemory {
        let device = self.devices.entry(failure.request.device).or_default();
        let mut ranges = Vec::<(u64, u64)>::new();
        for (&start, &(size, _)) in &device.segments {
            let end = start.saturating_add(size);
            match ranges.last_mut() {
                Some((_, last_end)) if failure.expandable && *last_end == start => *last_end = end,
                _ => ranges.push((start, end)),
            }
        }
        tensors.sort_unstable_by_key(|(address, _)| *address);
        let within = |&(start, end): &(u64, u64)| {
            let [from, to] =
                [start, end].map(|limit| tensors.partition_point(|(address, _)| *address < limit));
            lay_out(start, end - start, &tensors[from..to])
        };
        let (mut segments, gaps): (Vec<_>, Vec<_>) = ranges.iter().map(within).unzip();

        segments.sort_by_key(|segment| Reverse((segment.free_bytes, segment.size)));
        segments.truncate(MOST_SEGMENTS);
        let mut room = MOST_PIECES;
        for segment in &mut segments {
            match room.checked_sub(segment.pieces.len()) {
                Some(left) => room = left,
                None => segment.pieces.clear(),
            }
        }
        OutOfMemory {
            failure,
            books: Books { at_ns: now_ns, ..device.now },
            largest_gap_bytes: gaps.into_iter().max().unwrap_or(0),
            segment_count: ranges.len() as u64,
            segments,
        }
    }
}

/// The segment that has `tensors`, and its largest gap.
fn lay_out(start: u64, size: u64, tensors: &[(u64, Block)]) -> (Segment, u64) {
    let (mut pieces, mut filled_to, mut gaps) = (Vec::<Piece>::new(), 0, Vec::new());
    for (address, block) in tensors {
        let offset = address - start;
        gaps.push(offset.saturating_sub(filled_to));
        match pieces.last_mut() {
            Some(last) if offset == filled_to && last.context == block.context => {
                last.size = last.size.saturating_add(block.size);
            }
            _ => pieces.push(Piece { offset, size: block.size, context: block.context }),
        }
        filled_to = filled_to.max(offset.saturating_add(block.size));
    }
    gaps.push(size.saturating_sub(filled_to));
    (Segment { size, free_bytes: gaps.iter().sum(), pieces }, gaps.into_iter().max().unwrap_or(0))
}
