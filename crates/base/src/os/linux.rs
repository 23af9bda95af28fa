//! The host's CPUs and memory, from Linux's `/proc` and `/sys`.

use memmap2::{Advice, MmapRaw};

use super::LogicalCpu;

/// Asks for huge pages, which spare the TLB when weights are streamed. Only speed depends on the answer.
pub fn prefer_huge_pages(map: &MmapRaw) {
    if let Err(error) = map.advise(Advice::HugePage) {
        tracing::debug!("huge pages are not available: {error}");
    }
}

fn kernel_file(path: &str) -> Option<String> {
    std::fs::read_to_string(path).ok()
}

/// What follows `key` on the line of `text` that starts with it.
fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(key)).map(str::trim)
}

fn leading_number(text: &str) -> Option<u64> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

pub fn allowed_cpus() -> Vec<LogicalCpu> {
    let status = kernel_file("/proc/self/status").unwrap_or_default();
    let ranges = field(&status, "Cpus_allowed_list:").unwrap_or_default().split(',');
    let number =
        |cpu: u64, name: &str| leading_number(&kernel_file(&format!("/sys/devices/system/cpu/cpu{cpu}/{name}"))?);
    ranges
        .filter_map(|range| Some(leading_number(range)?..=leading_number(range.rsplit('-').next()?)?))
        .flatten()
        .map(|cpu| LogicalCpu {
            core: number(cpu, "topology/thread_siblings_list").unwrap_or(cpu) as usize,
            capacity: number(cpu, "cpu_capacity").unwrap_or(1024) as usize,
        })
        .collect()
}

/// Arm's main ID register, which names the core's maker and model.
#[cfg(not(target_arch = "x86_64"))]
pub fn cpu_identity() -> Option<String> {
    kernel_file("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1").map(|text| text.trim().to_owned())
}

/// Bytes that this process could still take without swapping: the least that the system, its cgroups and its
/// limit on address space allow.
pub fn free_memory() -> Option<u64> {
    free_memory_from(kernel_file)
}

fn free_memory_from(read: impl Fn(&str) -> Option<String>) -> Option<u64> {
    let mut free = leading_number(field(&read("/proc/meminfo")?, "MemAvailable:")?)? * 1024;
    // `ulimit -v` counts every mapping, the model's file included.
    let address_space = || leading_number(field(&read("/proc/self/limits")?, "Max address space")?);
    let mapped = || Some(leading_number(field(&read("/proc/self/status")?, "VmSize:")?)? * 1024);
    if let Some(limit) = address_space() {
        free = free.min(limit.saturating_sub(mapped().unwrap_or(0)));
    }
    for line in read("/proc/self/cgroup").unwrap_or_default().lines() {
        let (root, limit, anonymous, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => ("/sys/fs/cgroup", "memory.max", "anon ", path),
            [_, "memory", path] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ", path),
            _ => continue,
        };
        for group in std::path::Path::new(path).ancestors().filter_map(|group| group.to_str()) {
            let file = |name: &str| read(&format!("{root}{}/{name}", group.trim_end_matches('/')));
            // The page cache counts towards the limit too, but gives way.
            let used = file("memory.stat").and_then(|stat| leading_number(field(&stat, anonymous)?)).unwrap_or(0);
            if let Some(limit) = file(limit).and_then(|text| leading_number(&text)) {
                free = free.min(limit.saturating_sub(used));
            }
        }
    }
    Some(free)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_tightest_cgroup_limit_counts() {
        let free = |parent_limit: &'static str| {
            super::free_memory_from(|path| {
                let text = match path {
                    "/proc/meminfo" => "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n",
                    "/proc/self/cgroup" => "0::/pod/app\n",
                    "/sys/fs/cgroup/pod/app/memory.max" => "max\n",
                    "/sys/fs/cgroup/pod/memory.max" => parent_limit,
                    "/sys/fs/cgroup/pod/memory.stat" => "anon 1000\nfile 4000\n",
                    _ => return None,
                };
                Some(text.to_owned())
            })
        };
        assert_eq!(free("5000\n"), Some(4000));
        assert_eq!(free("max\n"), Some(8000 * 1024));
    }
}
