//! Bytes that are kept on disk, because a large model's would not fit in memory beside its training.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

const CHUNK: usize = 1 << 20;

/// A run of bytes in an open file, which outlives its name.
#[derive(Clone)]
pub struct Spool {
    file: Arc<File>,
    start: u64,
    pub len: usize,
}

impl Spool {
    /// Keeps what `fill` writes in a file of `folder` that has no name.
    pub fn write<E: From<io::Error>>(
        folder: &Path,
        fill: impl FnOnce(&mut dyn Write) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut buffered = BufWriter::new(tempfile::tempfile_in(folder)?);
        fill(&mut buffered)?;
        Ok(Self::whole(buffered.into_inner().map_err(io::Error::from)?)?)
    }

    pub fn whole(file: File) -> io::Result<Self> {
        Ok(Self { len: file.metadata()?.len() as usize, start: 0, file: Arc::new(file) })
    }

    pub fn part(&self, start: usize, len: usize) -> Self {
        Self { file: Arc::clone(&self.file), start: self.start + start as u64, len }
    }

    /// Every chunk but the last has a length that any number's size divides.
    pub fn each_chunk(&self, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let (mut file, mut chunk) = (&*self.file, vec![0; CHUNK.min(self.len)]);
        file.seek(SeekFrom::Start(self.start))?;
        (0..self.len).step_by(CHUNK).try_for_each(|done| {
            let chunk = &mut chunk[..CHUNK.min(self.len - done)];
            file.read_exact(chunk).and_then(|()| take(chunk))
        })
    }

    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.len);
        self.each_chunk(|chunk| bytes.write_all(chunk)).map(|()| bytes)
    }

    pub fn hash(&self, seed: u64) -> io::Result<u64> {
        let mut hasher = Xxh3::with_seed(seed);
        self.each_chunk(|chunk| hasher.write_all(chunk)).map(|()| hasher.digest())
    }
}
