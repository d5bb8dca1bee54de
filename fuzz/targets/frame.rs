#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| burn_ccl::fuzzing::frame(bytes));
