//! The team of a build without threads.

#[derive(Default)]
pub struct Team {}

impl Team {
    pub fn new(_threads: usize) -> Self {
        Self {}
    }

    pub fn threads(&self) -> usize {
        1
    }

    pub fn each<Part>(&mut self, parts: impl Iterator<Item = Part>, work: impl Fn(Part)) {
        parts.for_each(work);
    }
}
