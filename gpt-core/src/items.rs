//! A compact record of the items that a model was trained on.

use crate::Random;

/// A Bloom filter. It knows every item that was put in, and mistakes about one other in 2,000 for one of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ItemFilter<Bytes>(pub Bytes);

const PROBES: usize = 8;

impl<Bytes: AsRef<[u8]>> ItemFilter<Bytes> {
    /// The bytes that suit so many items. Past 32 million items the size stays, and mistakes grow more frequent.
    pub fn len_for(items: usize) -> usize {
        items.saturating_mul(2).clamp(64, 64 << 20)
    }

    /// Whether the item was probably put in.
    pub fn contains(&self, item: &str) -> bool {
        let bytes = self.0.as_ref();
        !bytes.is_empty() && probes(item, bytes.len()).all(|(byte, bit)| bytes[byte] & bit != 0)
    }

    /// Puts an item in. The filter must not be empty.
    pub fn insert(&mut self, item: &str)
    where
        Bytes: AsMut<[u8]>,
    {
        let bytes = self.0.as_mut();
        probes(item, bytes.len()).for_each(|(byte, bit)| bytes[byte] |= bit);
    }
}

/// The 64-bit FNV-1a hash of an item's UTF-8, which is part of the file format.
pub fn hash_item(item: &str) -> u64 {
    item.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

fn probes(item: &str, len: usize) -> impl Iterator<Item = (usize, u8)> + use<> {
    let mut random = Random::new(hash_item(item));
    (0..PROBES).map(move |_| random.below(8 * len)).map(|bit| (bit / 8, 1 << (bit % 8)))
}

#[cfg(test)]
mod tests {
    use std::{format, vec};

    use super::*;

    #[test]
    fn it_knows_every_item_and_few_others() {
        let mut filter = ItemFilter(vec![0; ItemFilter::<&[u8]>::len_for(10_000)]);
        (0..10_000).for_each(|number| filter.insert(&format!("item {number}")));
        assert!((0..10_000).all(|number| filter.contains(&format!("item {number}"))));
        let mistakes = (10_000..110_000).filter(|number| filter.contains(&format!("item {number}"))).count();
        assert!(mistakes < 100, "{mistakes}");
    }

    #[test]
    fn the_hash_is_fnv_1a() {
        assert_eq!(hash_item("foobar"), 0x8594_4171_f739_67e8);
    }
}
