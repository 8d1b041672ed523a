//! Which device was asked for, and whether it can be used.

use core::fmt;
use core::str::FromStr;
use std::format;
use std::string::String;

use super::driver::Context;
use super::nvrtc::{Nvrtc, format_capability};
use super::{CudaError, Result, blas, discovery};
use crate::Format;

/// The oldest compute capability that the kernels support.
const MIN_CAPABILITY: u32 = 75;

/// What `--device` names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// A GPU if the machine has a usable one, and otherwise the processor.
    Auto,
    /// The processor.
    Cpu,
    /// The GPU of this number, or whichever falls to this process.
    Cuda(Option<usize>),
}

impl Device {
    /// Opens its GPU. Returns `None` for [`Self::Cpu`], and for [`Self::Auto`] on a machine that has no GPU.
    ///
    /// `local_index` counts the processes of one machine, which take its GPUs in turn.
    pub fn open_card(self, local_index: usize) -> Result<Option<Card>> {
        self.resolve_index(local_index)?.map(Card::open).transpose()
    }

    /// Returns the UUID of the GPU that [`Self::open_card`] would open. It creates no context.
    pub fn read_uuid(self, local_index: usize) -> Result<Option<[u8; 16]>> {
        self.resolve_index(local_index)?.map(discovery::read_uuid).transpose()
    }

    fn resolve_index(self, local_index: usize) -> Result<Option<usize>> {
        match self {
            Self::Cpu => Ok(None),
            Self::Auto if !discovery::has_device() => Ok(None),
            Self::Cuda(Some(index)) => Ok(Some(index)),
            // A scheduler may show each process only its own.
            Self::Auto | Self::Cuda(None) => Ok(Some(local_index % discovery::count_devices()?.max(1))),
        }
    }
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(name: &str) -> core::result::Result<Self, Self::Err> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(None)),
            _ => (name.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(|index| Self::Cuda(Some(index))))
                .ok_or("the devices are auto, cpu, cuda and cuda:N"),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(None) => f.write_str("cuda"),
            Self::Cuda(Some(index)) => write!(f, "cuda:{index}"),
        }
    }
}

/// A GPU that the kernels can run on.
#[derive(Clone, Debug)]
pub struct Card {
    /// As the driver counts.
    pub index: usize,
    /// As the driver names it.
    pub name: String,
    /// Its compute capability, such as 90 for sm_90.
    pub capability: u32,
    /// In bytes.
    pub memory: u64,
    /// Its multiprocessors, by which tiles are chosen.
    pub processors: usize,
    /// The maximum shared memory of one thread block, in bytes.
    pub max_shared_bytes: usize,
    pub(super) context: Context,
}

impl Card {
    /// Finds the driver, the card and NVRTC, or says which of them is missing or too old.
    pub fn open(index: usize) -> Result<Self> {
        discovery::open_device(index, |name, capability| {
            if capability < MIN_CAPABILITY {
                let actual = format_capability(capability);
                let minimum = format_capability(MIN_CAPABILITY);
                return Err(CudaError(format!(
                    "{name} is too old: its compute capability is {actual}, not {minimum} or more"
                )));
            }
            Nvrtc::find_for_driver(capability).map(drop)
        })
    }

    /// The bytes that nothing is using now.
    pub fn free_memory(&self) -> Result<u64> {
        self.context.free_memory()
    }

    /// The fastest to train in. Before sm_80 there are no tensor cores for bf16.
    pub fn training_format(&self) -> Format {
        if self.capability >= 80 { Format::Bf16Dot } else { Format::F32 }
    }

    /// Whether cuBLASLt is installed and works. Without it, large products take the kernel that small ones do.
    ///
    /// It loads the library, which is slow.
    pub fn has_blas(&self) -> bool {
        self.context.enter().is_ok() && blas::Blas::open().is_some()
    }

    /// The version of cuBLASLt, such as 130100, if [`Self::has_blas`].
    pub fn get_blas_version(&self) -> Option<usize> {
        blas::Blas::load_version().filter(|_| self.has_blas())
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "cuda:{} ({})", self.index, self.name)
    }
}
