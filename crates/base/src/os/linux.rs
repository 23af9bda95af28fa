//! The host's CPUs and memory, from Linux's `/proc` and `/sys`.

use memmap2::{Advice, MmapRaw};

use super::{CpuSet, LogicalCpu};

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

/// The numbers in a list such as `0-3,8`.
fn listed(list: &str) -> impl Iterator<Item = usize> {
    let range = |text: &str| Some(leading_number(text)? as usize..=leading_number(text.rsplit('-').next()?)? as usize);
    list.trim().split(',').filter_map(range).flatten()
}

fn allowed(read: impl Fn(&str) -> Option<String>) -> CpuSet {
    listed(field(&read("/proc/self/status").unwrap_or_default(), "Cpus_allowed_list:").unwrap_or_default()).collect()
}

pub fn allowed_cpus() -> Vec<LogicalCpu> {
    let number = |cpu: usize, name: &str| {
        Some(leading_number(&kernel_file(&format!("/sys/devices/system/cpu/cpu{cpu}/{name}"))?)? as usize)
    };
    allowed(kernel_file)
        .into_iter()
        .map(|cpu| LogicalCpu {
            core: number(cpu, "topology/thread_siblings_list").unwrap_or(cpu),
            capacity: number(cpu, "cpu_capacity").unwrap_or(1024),
        })
        .collect()
}

/// The allowed CPUs of each NUMA node that has any.
pub fn numa_nodes() -> Vec<CpuSet> {
    numa_nodes_from(kernel_file)
}

fn numa_nodes_from(read: impl Fn(&str) -> Option<String>) -> Vec<CpuSet> {
    let allowed = allowed(&read);
    let list = |name: &str| read(&format!("/sys/devices/system/node/{name}")).unwrap_or_default();
    listed(&list("online"))
        .map(|node| listed(&list(&format!("node{node}/cpulist"))).filter(|cpu| allowed.contains(cpu)).collect())
        .filter(|cpus: &CpuSet| !cpus.is_empty())
        .collect()
}

/// Keeps the calling thread on `cpus`.
pub fn pin_thread(cpus: &[usize]) -> std::io::Result<()> {
    const WORD: usize = libc::c_ulong::BITS as usize;
    let mut mask: Vec<libc::c_ulong> = vec![0; cpus.iter().max().map_or(0, |last| last / WORD) + 1];
    cpus.iter().for_each(|cpu| mask[cpu / WORD] |= 1 << (cpu % WORD));
    // SAFETY: the call only reads the mask, and is told its size.
    match unsafe { libc::sched_setaffinity(0, size_of_val(&*mask), mask.as_ptr().cast()) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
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
    fn nodes_have_only_their_allowed_cpus() {
        let nodes = |allowed: &str| {
            super::numa_nodes_from(|path| {
                Some(match path.trim_start_matches("/sys/devices/system/node/") {
                    "/proc/self/status" => format!("Cpus_allowed:\tff\nCpus_allowed_list:\t{allowed}\n"),
                    "online" => "0-1,3\n".to_owned(),
                    "node0/cpulist" => "0-1,4-5\n".to_owned(),
                    // A node may be memory alone.
                    "node1/cpulist" => "\n".to_owned(),
                    "node3/cpulist" => "2-3,6-7\n".to_owned(),
                    _ => return None,
                })
            })
        };
        assert_eq!(nodes("0-7"), [[0, 1, 4, 5], [2, 3, 6, 7]]);
        assert_eq!(nodes("3,6"), [[3, 6]]);
        assert!(super::numa_nodes_from(|_| None).is_empty());
    }

    #[test]
    fn a_pinned_thread_is_allowed_only_its_cpus() {
        let own = || super::allowed(|_| super::kernel_file("/proc/thread-self/status"));
        let last = *own().last().unwrap();
        let pinned = std::thread::spawn(move || super::pin_thread(&[last]).map(|()| own()));
        assert_eq!(pinned.join().unwrap().unwrap(), [last]);
    }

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
