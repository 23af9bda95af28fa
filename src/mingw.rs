//! Code that is compiled without the FMA instruction calls C's `fmaf` or `fma`. MinGW's `fmaf` does not give the
//! instruction's bits, so these take the place of both.

#[unsafe(no_mangle)]
extern "C" fn fmaf(a: f32, b: f32, c: f32) -> f32 {
    libm::fmaf(a, b, c)
}

#[unsafe(no_mangle)]
extern "C" fn fma(a: f64, b: f64, c: f64) -> f64 {
    libm::fma(a, b, c)
}

/// The linker must have taken both before it comes to the crates that call them.
#[used]
static KEPT: (extern "C" fn(f32, f32, f32) -> f32, extern "C" fn(f64, f64, f64) -> f64) = (fmaf, fma);
