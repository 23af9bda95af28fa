//! The kinds of core in a Mac, from the `hw.perflevel` settings of its kernel.

use super::LogicalCpu;

/// macOS gives no figure. This one is low enough to leave efficiency cores out of decode.
const EFFICIENCY_CAPACITY: usize = 256;
const FULL_CAPACITY: usize = 1024;

/// One for each physical core, or `None` where the system does not tell kinds apart. `setting` reads one by name.
pub fn cores(setting: impl Fn(&str) -> Option<Vec<u8>>) -> Option<Vec<LogicalCpu>> {
    let number = |name: &str| Some(u32::from_ne_bytes(setting(name)?.try_into().ok()?) as usize);
    let mut capacities = Vec::new();
    for level in 0..number("hw.nperflevels")? {
        // Levels go from the fastest down, but the slowest need not be of efficiency cores, so its name decides.
        let efficient = setting(&format!("hw.perflevel{level}.name"))?.starts_with(b"Efficiency");
        let capacity = if efficient { EFFICIENCY_CAPACITY } else { FULL_CAPACITY };
        capacities.extend(std::iter::repeat_n(capacity, number(&format!("hw.perflevel{level}.physicalcpu"))?));
    }
    let cores: Vec<_> = (0..).zip(capacities).map(|(core, capacity)| LogicalCpu { core, capacity }).collect();
    (!cores.is_empty()).then_some(cores)
}

/// The bytes of a short setting of the kernel.
#[cfg(target_os = "macos")]
pub fn sysctl(name: &str) -> Option<Vec<u8>> {
    let name = std::ffi::CString::new(name).ok()?;
    let mut bytes = [0_u8; 64];
    let mut len = bytes.len();
    // SAFETY: `name` ends in a zero, the call writes at most `len` bytes, and it is given no new value to set.
    let status =
        unsafe { libc::sysctlbyname(name.as_ptr(), bytes.as_mut_ptr().cast(), &mut len, std::ptr::null_mut(), 0) };
    bytes.get(..len).filter(|_| status == 0).map(<[u8]>::to_vec)
}

#[cfg(test)]
mod tests {
    /// The capacities on a mock Mac that has these kinds and numbers of cores.
    fn capacities(levels: &[(&str, u32)]) -> Option<Vec<usize>> {
        let mut settings = std::collections::HashMap::new();
        settings.insert("hw.nperflevels".to_owned(), (levels.len() as u32).to_ne_bytes().to_vec());
        for (level, (name, count)) in levels.iter().enumerate() {
            settings.insert(format!("hw.perflevel{level}.name"), format!("{name}\0").into_bytes());
            settings.insert(format!("hw.perflevel{level}.physicalcpu"), count.to_ne_bytes().to_vec());
        }
        Some(super::cores(|name| settings.get(name).cloned())?.iter().map(|cpu| cpu.capacity).collect())
    }

    #[test]
    fn only_efficiency_cores_are_marked_slow() {
        assert_eq!(capacities(&[("Performance", 2), ("Efficiency", 3)]), Some(vec![1024, 1024, 256, 256, 256]));
        assert_eq!(capacities(&[("Faster", 1), ("Performance", 2)]), Some(vec![1024; 3]));
        assert_eq!(capacities(&[]), None);
        assert!(super::cores(|_| None).is_none(), "an older system has no such settings");
    }
}
