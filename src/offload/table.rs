//! A plugin's table of functions, in either version of the interface, and how a call through it fails.

use std::mem::offset_of;
use std::path::Path;

use super::{abi, sublayers};
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub enum Table {
    /// Version 1.
    ByLayer(&'static abi::Plugin),
    BySublayer(&'static sublayers::Plugin),
}

/// A member that both versions have, with one type.
macro_rules! in_both {
    ($table:expr, $member:ident) => {
        match $table {
            $crate::offload::table::Table::ByLayer(table) => table.$member,
            $crate::offload::table::Table::BySublayer(table) => table.$member,
        }
    };
}
pub(super) use in_both;

impl Table {
    pub fn load(path: &Path) -> Result<Self> {
        let refuse = |why: String| Error::Device(format!("{} {why}", path.display()));
        // SAFETY: a library that the user installed as a plugin is trusted, as the program is.
        let library = unsafe { libloading::Library::new(path) }.map_err(|error| {
            let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
            refuse(format!("cannot be loaded ({cause}); build or install it again"))
        })?;
        // Drivers leave threads and exit handlers behind, so a library is never unloaded.
        let library = std::mem::ManuallyDrop::new(library);
        // SAFETY: the header gives this symbol this type.
        let table = unsafe { library.get::<abi::Entry>(abi::ENTRY_SYMBOL).map_or(std::ptr::null(), |entry| entry()) };
        if table.is_null() {
            return Err(refuse(format!("is not a plugin: it gives no table through {}", abi::ENTRY_SYMBOL)));
        }
        // SAFETY: the table of every version starts with its size and its version, and the library stays loaded.
        let complete = unsafe {
            match table.cast::<[u32; 2]>().read() {
                [size, abi::ABI_VERSION] => complete(table, size, offset_of!(abi::Plugin, open)).map(Self::ByLayer),
                [size, sublayers::ABI_VERSION_2] => {
                    complete(table.cast(), size, offset_of!(sublayers::Plugin, open)).map(Self::BySublayer)
                }
                [_, version] => {
                    return Err(refuse(format!(
                        "has ABI version {version}, and this program needs 1 or 2; build both from one source"
                    )));
                }
            }
        };
        complete.ok_or_else(|| {
            refuse("has an incomplete table of functions; build it against this version's header".into())
        })
    }

    pub fn is_exact(self) -> bool {
        in_both!(self, exact) != 0
    }
}

/// The table, if it has its version's size and no null function.
///
/// # Safety
/// `size` bytes must be readable for good, and a `T` must be nothing but functions from `first_function` on.
unsafe fn complete<T>(table: *const T, size: u32, first_function: usize) -> Option<&'static T> {
    let mut functions = first_function / size_of::<usize>()..size_of::<T>() / size_of::<usize>();
    // SAFETY: the functions are read only if the table is large enough to hold them, and with none null it is a `T`.
    unsafe {
        (size as usize == size_of::<T>() && functions.all(|at| *table.cast::<usize>().add(at) != 0)).then(|| &*table)
    }
}

/// Why a plugin did not do what it was asked.
pub struct Refusal {
    pub(super) status: abi::Status,
    pub reason: String,
}

impl Refusal {
    pub fn is_lack_of_memory(&self) -> bool {
        self.status == abi::NO_MEMORY
    }

    pub fn is_lack_of_driver(&self) -> bool {
        self.status == sublayers::NO_DRIVER
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Device(refusal.reason)
    }
}

pub(super) fn checked(call: impl FnOnce(&mut abi::Text) -> abi::Status) -> Result<(), Refusal> {
    let mut text = abi::Text::default();
    match call(&mut text) {
        abi::OK => Ok(()),
        status if text.bytes[0] == 0 => Err(Refusal { status, reason: format!("the plugin gave status {status}") }),
        status => Err(Refusal { status, reason: text.to_string() }),
    }
}
