//! Every kernel through the real NVRTC, which needs no GPU.

use gpt_kernels::cuda::assembler_reports;

fn assert_no_spills(capability: u32) {
    for (module, report) in assembler_reports(capability).unwrap() {
        let frames: Vec<_> = report.lines().filter(|line| line.contains("bytes stack frame")).collect();
        let is_clean = |line: &&str| line.contains(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads");
        assert!(!frames.is_empty(), "{module} has no kernel:\n{report}");
        assert!(frames.iter().all(is_clean), "{module} spills:\n{report}");
        assert!(!report.contains("warning"), "{module} has a warning:\n{report}");
    }
}

macro_rules! test_architectures {
    ($($name:ident: $capability:literal,)*) => {$(
        #[test]
        #[ignore = "needs NVRTC"]
        fn $name() {
            assert_no_spills($capability);
        }
    )*};
}

test_architectures! {
    nvrtc_compiles_for_sm_75: 75,
    nvrtc_compiles_for_sm_80: 80,
    nvrtc_compiles_for_sm_86: 86,
    nvrtc_compiles_for_sm_89: 89,
    nvrtc_compiles_for_sm_90: 90,
    nvrtc_compiles_for_sm_100: 100,
    nvrtc_compiles_for_sm_120: 120,
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_rejects_an_unknown_architecture_by_name() {
    let error = assembler_reports(990).unwrap_err().to_string();
    assert!(error.contains("cannot compile for compute capability 99.0"), "{error}");
}
