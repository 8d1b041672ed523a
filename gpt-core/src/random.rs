//! The random generator, which is part of the contract: a seed gives the same numbers in every release.

/// SplitMix64. The `n`th number is `mix(seed + n · γ)`, so any of them can be had without those before it.
#[derive(Clone, Debug)]
pub struct Random(u64);

const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

impl Random {
    /// The generator of a seed.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// The seed of a generator that goes on as this one would.
    pub fn seed(&self) -> u64 {
        self.0
    }

    /// An independent generator for each `index`, whose seed is the number that this one would give after `index`
    /// others.
    pub fn branch(&self, index: u64) -> Self {
        Self(Self(self.0.wrapping_add(index.wrapping_mul(GAMMA))).next_u64())
    }

    /// 64 random bits.
    pub fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(GAMMA);
        let x = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    }

    /// A number in `[0, 1)`, from the top 24 bits.
    pub fn uniform(&mut self) -> f32 {
        (self.next_u64() >> 40) as u32 as f32 / (1 << 24) as f32
    }

    /// A number in `0..bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.next_u64()) * bound as u128) >> 64) as usize
    }

    /// A standard normal number, by the Box-Muller transform.
    pub fn normal(&mut self) -> f32 {
        libm::sqrtf(-2.0 * libm::logf(1.0 - self.uniform())) * libm::cosf(core::f32::consts::TAU * self.uniform())
    }
}
