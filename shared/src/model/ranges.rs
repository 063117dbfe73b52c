//! Sets of ids, as sorted ranges that do not touch.

use std::ops::Range;

/// Adds `more` to the set. Those may overlap, and come in any order.
pub fn unite(set: &mut Vec<Range<u32>>, more: impl IntoIterator<Item = Range<u32>>) {
    set.extend(more);
    set.sort_unstable_by_key(|range| range.start);
    set.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        kept.end = if touches { kept.end.max(next.end) } else { kept.end };
        touches
    });
}

pub fn contains(set: &[Range<u32>], id: u32) -> bool {
    set.get(set.partition_point(|range| range.end <= id)).is_some_and(|range| range.start <= id)
}
