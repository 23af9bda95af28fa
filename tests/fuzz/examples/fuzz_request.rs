#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    widelane_fuzz::request::check(input);
});
