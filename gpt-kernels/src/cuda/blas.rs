//! Large bf16 matmuls, through cuBLASLt.
//!
//! Its matrices are column-major, so ours are their transposes: it computes `outᵀ = right · leftᵀ`.
#![allow(unsafe_code)]

use core::ffi::c_void;
use std::collections::HashMap;
use std::format;

use cudarc::cublaslt::result::{self as lt, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Attribute, cublasLtMatmulPreferenceAttributes_t as Preference,
    cudaDataType as Type,
};

use super::arguments::{Epilogue, Matrix};
use super::driver::{Handle, Stream};
use super::operand::MatmulOperand;
use super::{CudaError, Result, libraries};

/// In bytes. It is what NVIDIA recommends for Hopper.
pub const WORKSPACE: usize = 32 << 20;

/// Both operands are row-major bf16, and every row of them and of the result starts on 16 bytes. The addend and the
/// bias have the type of the result.
#[derive(Clone, PartialEq)]
pub struct Matmul {
    pub epilogue: Epilogue,
    pub operands: [MatmulOperand; 2],
    pub workspace: u64,
}

/// All that an algorithm depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    /// The rows, columns and stride of the right operand, the left operand and the result.
    layouts: [[i32; 3]; 3],
    transposed: [bool; 2],
    is_bf16: bool,
    has_bias: bool,
}

impl Matmul {
    fn shape(&self) -> Shape {
        let (Self { epilogue: out, operands: [left, right], .. }, of) =
            (self, |Matrix { rows, columns, row_stride, .. }| [rows, columns, row_stride]);
        Shape {
            layouts: [of(right.matrix), of(left.matrix), [out.rows, out.columns, out.stride]],
            transposed: [left.is_transposed, right.is_transposed],
            is_bf16: out.out.is_bf16(),
            has_bias: out.bias != 0,
        }
    }
}

pub struct Blas {
    plans: HashMap<Shape, Option<(Descriptions, sys::cublasLtMatmulAlgo_t)>>,
    handle: Handle<sys::cublasLtContext>,
}

impl Blas {
    /// Loads the library and returns its version, or `None` if it is missing or too old.
    pub fn load_version() -> Option<usize> {
        // SAFETY: the library is loaded, and asking its version has no conditions.
        let version = libraries::load_cublaslt().then(|| unsafe { sys::cublasLtGetVersion() });
        version.filter(|&version| version >= 120_000)
    }

    /// `None` if the library is missing, too old, or does not start.
    pub fn open() -> Option<Self> {
        Self::load_version()?;
        Some(Self { plans: HashMap::new(), handle: Handle(lt::create_handle().ok()?) })
    }

    /// Takes the library's first choice, and times none: the choice decides the rounding, and a seed repeats its bytes.
    pub fn plan(&mut self, matmul: &Matmul) -> bool {
        // Whatever keeps it from planning, our own kernel can do the matmul.
        let plan = || {
            let descriptions = Descriptions::new(matmul.shape(), matmul.epilogue.bias).ok()?;
            descriptions.algorithm(self.handle).ok().map(|algorithm| (descriptions, algorithm))
        };
        self.plans.entry(matmul.shape()).or_insert_with(plan).is_some()
    }

    /// [`Self::plan`] must have accepted `matmul`.
    pub fn start(&self, matmul: &Matmul, stream: &Stream) -> Result<()> {
        let Matmul { epilogue: Epilogue { out, addend, bias, alpha, beta, .. }, operands: [left, right], .. } = matmul;
        let (descriptions, algorithm) = self.plans[&matmul.shape()].as_ref().expect("a planned matmul");
        let ([a, b, d], out) = (descriptions.layouts.map(|layout| layout.0), out.address());
        let addend = if addend.is_null() { out } else { addend.address() };
        descriptions.set_bias(*bias).map_err(failure)?;
        // SAFETY: the handles are alive, the scales are f32 on the host, and the addresses are on the card.
        let status = unsafe {
            sys::cublasLtMatmul(
                self.handle.0,
                descriptions.matmul.0,
                untyped(alpha),
                right.matrix.data as _,
                a,
                left.matrix.data as _,
                b,
                untyped(beta),
                addend as _,
                d,
                out as _,
                d,
                algorithm,
                matmul.workspace as _,
                WORKSPACE,
                stream.0.0.cast(),
            )
        };
        status.result().map_err(failure)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: it is alive, and not used again.
        unsafe { lt::destroy_handle(self.handle.0) }.ok();
    }
}

struct Descriptions {
    matmul: Handle<sys::cublasLtMatmulDescOpaque_t>,
    layouts: [Handle<sys::cublasLtMatrixLayoutOpaque_t>; 3],
}

type Status<T> = core::result::Result<T, CublasError>;

impl Descriptions {
    fn new(
        Shape { layouts: [a, b, d], transposed: [left, right], is_bf16, has_bias }: Shape,
        bias: u64,
    ) -> Status<Self> {
        let layout = |[rows, columns, stride]: [i32; 3], is_bf16| {
            let kind = if is_bf16 { Type::CUDA_R_16BF } else { Type::CUDA_R_32F };
            lt::create_matrix_layout(kind, columns as u64, rows as u64, stride.into()).map(Handle)
        };
        let new = Self {
            matmul: Handle(lt::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, Type::CUDA_R_32F)?),
            layouts: [layout(a, true)?, layout(b, true)?, layout(d, is_bf16)?],
        };
        // CUBLAS_OP_N is 0, and CUBLAS_OP_T is 1.
        new.set(Attribute::CUBLASLT_MATMUL_DESC_TRANSA, i32::from(!right))?;
        new.set(Attribute::CUBLASLT_MATMUL_DESC_TRANSB, i32::from(left))?;
        if has_bias {
            new.set(Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE, sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS)?;
        }
        new.set_bias(bias).map(|()| new)
    }

    fn set_bias(&self, bias: u64) -> Status<()> {
        self.set(Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)
    }

    fn set<T>(&self, attribute: Attribute, value: T) -> Status<()> {
        // SAFETY: the handle is alive, and the library checks the value's size.
        unsafe { lt::set_matmul_desc_attribute(self.matmul.0, attribute, untyped(&value), size_of::<T>()) }
    }

    fn algorithm(&self, handle: Handle<sys::cublasLtContext>) -> Status<sys::cublasLtMatmulAlgo_t> {
        let (preferences, [a, b, d]) = (lt::create_matmul_pref()?, self.layouts.map(|layout| layout.0));
        // Unless it is told, it assumes addresses on 256 bytes, and may add partial sums in bf16.
        let limits = [
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 16),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 16),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 16),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 16),
            (
                Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32,
            ),
        ];
        // SAFETY: the handles are alive, each value has its attribute's type, and `preferences` is not used again.
        let found = unsafe {
            let (max_workspace, workspace) = (Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE as u64);
            let found =
                lt::set_matmul_pref_attribute(preferences, max_workspace, untyped(&workspace), 8)
                    .and(limits.iter().try_for_each(|(name, value)| {
                        lt::set_matmul_pref_attribute(preferences, *name, untyped(value), 4)
                    }))
                    .and_then(|()| lt::get_matmul_algo_heuristic(handle.0, self.matmul.0, a, b, d, d, preferences));
            lt::destroy_matmul_pref(preferences).and(found)
        };
        found.map(|found| found.algo)
    }
}

impl Drop for Descriptions {
    fn drop(&mut self) {
        // SAFETY: they are alive, and not used again.
        unsafe {
            self.layouts.iter().for_each(|layout| _ = lt::destroy_matrix_layout(layout.0));
            lt::destroy_matmul_desc(self.matmul.0).ok();
        }
    }
}

fn untyped<T>(value: &T) -> *const c_void {
    core::ptr::from_ref(value).cast()
}

fn failure(CublasError(status): CublasError) -> CudaError {
    CudaError(format!("cuBLASLt failed: {status:?}"))
}
