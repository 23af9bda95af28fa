//! The few calls of the CUDA driver that the plugin makes. Passes go through the main stream, and weights through
//! streams beside it.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::rc::Rc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute, CUresult};

use crate::kernel::{Kernel, Launch};
use crate::memory::{Account, Memory};
use crate::{Failure, Result, abi, sublayers};

/// An address in the device's memory.
pub type Address = u64;

/// Kernels that ask for different splits between shared memory and L1 cannot overlap on a multiprocessor.
const SHARED_PERCENT: i32 = 50;

/// Left free for kernels, graphs and the rounding of small allocations.
const RESERVED_BYTES: usize = 64 << 20;
/// Also left free, for a display and for other programs, unless a limit does that.
const COURTESY_BYTES: usize = 192 << 20;

/// Calls the driver. Each use passes live handles, and pointers to locals or to memory of the stated size.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: see above; the context is current, since every entry to the plugin makes it so.
        checked(stringify!($function), unsafe { sys::$function($($argument),*) })
    };
}
pub(crate) use call;

pub fn out_of_memory() -> Failure {
    let remedy = "lower --context or --offload-layers, raise --offload-memory, or hold fewer sequences";
    Failure(abi::NO_MEMORY, format!("the GPU is out of memory; {remedy}"))
}

pub fn checked(function: &str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(out_of_memory()),
        error => Err(Failure(abi::FAILED, format!("{} gave {error:?}", function.trim_end_matches("_v2")))),
    }
}

pub struct Gpu {
    pub ordinal: i32,
    pub name: String,
    /// The compute capability, as 90 for 9.0.
    pub architecture: i32,
    /// The driver's CUDA version, as 13000 for 13.0.
    pub version: i32,
    pub processors: usize,
    pub shared_bytes: usize,
    pub account: Rc<Account>,
    /// What the driver's own context takes, with the reserve.
    overhead: usize,
    pub main: Stream,
    /// Last, so that it outlives the stream.
    context: Context,
}

struct Context(sys::CUdevice, sys::CUcontext);

impl Gpu {
    pub fn open(ordinal: i32, memory_limit: Option<usize>) -> Result<Self> {
        let absent = |cause: String| Failure(abi::UNAVAILABLE, cause);
        // SAFETY: this only tries to load the driver's library.
        if !unsafe { sys::is_culib_present() } {
            return Err(Failure(sublayers::NO_DRIVER, "the NVIDIA driver (libcuda) is not installed".to_owned()));
        }
        let (mut count, mut version, mut device) = (0, 0, 0);
        call!(cuInit(0))
            .map_err(|Failure(_, why)| absent(format!("no GPU can be used ({why}); see what nvidia-smi says")))?;
        call!(cuDriverGetVersion(&mut version))?;
        if version < 12000 {
            return Err(absent("the NVIDIA driver is older than CUDA 12; update it".to_owned()));
        }
        call!(cuDeviceGetCount(&mut count))?;
        if !(0..count).contains(&ordinal) {
            return Err(absent(format!("there is no GPU {ordinal}; the driver sees {count}, numbered from 0")));
        }
        call!(cuDeviceGet(&mut device, ordinal))?;
        let attribute = |which| {
            let mut value = 0;
            call!(cuDeviceGetAttribute(&mut value, which, device)).map(|()| value)
        };
        let mut name = [0_u8; 256];
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let architecture = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if architecture < 80 {
            return Err(absent(format!("{name} is sm_{architecture}, and the kernels need sm_80 (Ampere) or later")));
        }
        let processors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let shared_bytes = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize;
        let mut context = null_mut();
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        let context = Context(device, context);
        call!(cuCtxSetCurrent(context.1))?;

        let (mut free, mut total) = (0, 0);
        call!(cuMemGetInfo_v2(&mut free, &mut total))?;
        // The driver does not say how much of what is in use is this process's. A context is mostly threads' stacks.
        let overhead = (total - free).min((128 << 20) + processors * (4 << 20)) + RESERVED_BYTES;
        let available = free.saturating_sub(RESERVED_BYTES + COURTESY_BYTES);
        let account = Rc::new(Account::default());
        account.limit.set(memory_limit.map_or(available, |limit| available.min(limit.saturating_sub(overhead))));
        let main = Stream::new()?;
        Ok(Self { ordinal, name, architecture, version, processors, shared_bytes, account, overhead, main, context })
    }

    pub fn enter(&self) -> Result<()> {
        call!(cuCtxSetCurrent(self.context.1))
    }

    /// An upper estimate of the most that the process has held.
    pub fn peak_bytes(&self) -> usize {
        self.overhead + self.account.peak.get()
    }

    /// For a lack of memory before anything is loaded.
    pub fn explain_limit(&self, failure: Failure) -> Failure {
        if failure.0 != abi::NO_MEMORY {
            return failure;
        }
        let needed = self.overhead / 1_000_000;
        Failure(
            abi::UNAVAILABLE,
            format!("the GPU or --offload-memory leaves no room beside the {needed} MB that CUDA itself takes"),
        )
    }

    /// It holds anything.
    pub fn allocate(&self, bytes: usize) -> Result<Memory> {
        Memory::new(&self.account, bytes)
    }

    pub fn zeroed(&self, bytes: usize) -> Result<Memory> {
        let memory = self.allocate(bytes)?;
        self.main.zero(&memory).map(|()| memory)
    }

    pub fn load(&self, cubin: &[u8], kernel: &Kernel) -> Result<Function> {
        // Graphs keep such launches from CUDA 12.3 on.
        let overlaps = kernel.overlaps() && self.architecture >= 90 && self.version >= 12030;
        let mut loaded = Function { module: null_mut(), function: null_mut(), overlaps };
        let (name, mut fixed) = (CString::new(kernel.name()).unwrap_or_default(), 0);
        call!(cuModuleLoadData(&mut loaded.module, cubin.as_ptr().cast()))?;
        call!(cuModuleGetFunction(&mut loaded.function, loaded.module, name.as_ptr()))?;
        let function = loaded.function;
        call!(cuFuncGetAttribute(&mut fixed, CUfunction_attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))?;
        let most = self.shared_bytes as i32 - fixed;
        call!(cuFuncSetAttribute(
            function,
            CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            most
        ))?;
        let split = CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
        let percent = if kernel.wants_shared_memory() { 100 } else { SHARED_PERCENT };
        call!(cuFuncSetAttribute(function, split, percent))?;
        Ok(loaded)
    }
}

pub struct Stream(sys::CUstream);

impl Stream {
    pub fn new() -> Result<Self> {
        let mut stream = null_mut();
        call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)).map(|()| Self(stream))
    }

    pub fn zero(&self, memory: &Memory) -> Result<()> {
        call!(cuMemsetD8Async(memory.start, 0, memory.bytes, self.0))
    }

    pub fn copy(&self, to: &Memory, from: &Memory) -> Result<()> {
        call!(cuMemcpyDtoDAsync_v2(to.start, from.start, to.bytes.min(from.bytes), self.0))
    }

    /// Ordinary memory has been read when this returns; pinned memory must stay as it is until the stream gets here.
    pub fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        call!(cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.0))
    }

    pub fn download(&self, to: &mut [u8], from: Address) -> Result<()> {
        call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.0))?;
        self.finish()
    }

    /// Waits for all work, and reports any fault in it.
    pub fn finish(&self) -> Result<()> {
        call!(cuStreamSynchronize(self.0))
    }

    /// Whether all work is done. It reports any fault too.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        match unsafe { sys::cuStreamQuery(self.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => checked("cuStreamQuery", result).map(|()| true),
        }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        call!(cuEventRecord(event.0, self.0))
    }

    /// Holds up later work until the point at which `event` was last recorded, if it ever was.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        call!(cuStreamWaitEvent(self.0, event.0, 0))
    }

    pub fn launch(&self, function: &Function, launch: &Launch) -> Result<()> {
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let (grid, block) = (launch.grid.map(|size| size as u32), launch.block.map(|size| size as u32));
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0],
            gridDimY: grid[1],
            gridDimZ: grid[2],
            blockDimX: block[0],
            blockDimY: block[1],
            blockDimZ: block[2],
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: self.0,
            attrs: &mut overlap,
            numAttrs: function.overlaps.into(),
        };
        let mut argument = launch.argument.as_ptr().cast::<c_void>().cast_mut();
        call!(cuLaunchKernelEx(&config, function.function, &mut argument, null_mut()))
    }

    /// Records the launches that `work` makes, without running them.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        call!(cuStreamBeginCapture_v2(self.0, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
        let recorded = work().and(call!(cuStreamEndCapture(self.0, &mut graph)));
        let outcome = recorded.and_then(|()| call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
        let _ = call!(cuGraphDestroy(graph));
        outcome.map(|()| Graph(executable))
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        call!(cuGraphLaunch(graph.0, self.0))
    }
}

// Freeing fails only after a fault, which has been reported.

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = call!(cuStreamDestroy_v2(self.0));
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _ = call!(cuDevicePrimaryCtxRelease_v2(self.0));
    }
}

pub struct Event(sys::CUevent);

impl Event {
    pub fn new() -> Result<Self> {
        let mut event = null_mut();
        call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)).map(|()| Self(event))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _ = call!(cuEventDestroy_v2(self.0));
    }
}

pub struct Function {
    module: sys::CUmodule,
    function: sys::CUfunction,
    /// From Hopper on, a kernel may start while the one before it runs; it waits for that one itself.
    overlaps: bool,
}

impl Drop for Function {
    fn drop(&mut self) {
        let _ = call!(cuModuleUnload(self.module));
    }
}

pub struct Graph(sys::CUgraphExec);

impl Drop for Graph {
    fn drop(&mut self) {
        let _ = call!(cuGraphExecDestroy(self.0));
    }
}
