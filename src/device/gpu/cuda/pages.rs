//! The pages of device memory that processes map from each other.
//!
//! CubeCL frees a page without notice. So each offer lists those that are left, and its receivers
//! unmap the others before they map any.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock, Weak};

use cudarc::driver::{CudaContext, sys};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::driver::DriverResult;

/// CUDA never gives a second allocation of the process the same one.
type PageId = u64;
type IpcHandle = [u64; 8];

/// The start and the handle of each page that this process has exported.
static EXPORTED: Mutex<BTreeMap<PageId, (u64, IpcHandle)>> = Mutex::new(BTreeMap::new());

/// A buffer, as its process describes it to the others.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Export {
    page: PageId,
    handle: IpcHandle,
    offset: u64,
}

impl Export {
    pub fn of(address: u64) -> DriverResult<Self> {
        let (start, _) = extent_of_page(address)?;
        let (page, mut exported) = (id_of_page(start)?, EXPORTED.lock());
        let handle = match exported.get(&page) {
            Some(&(_, handle)) => handle,
            None => {
                let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
                // SAFETY: `start` is that of an allocation, and the call fills in the handle.
                unsafe { sys::cuIpcGetMemHandle(&mut handle, start) }.result()?;
                exported.entry(page).or_insert((start, bytemuck::cast(handle.reserved))).1
            }
        };
        Ok(Self { page, handle, offset: address - start })
    }
}

/// A process, and those of its exported pages that it still has, in order.
#[derive(Serialize, Deserialize)]
pub struct Exporter {
    process: u64,
    pages: Vec<PageId>,
}

impl Exporter {
    pub fn this() -> Self {
        static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));
        let mut exported = EXPORTED.lock();
        exported.retain(|&page, &mut (start, _)| id_of_page(start).is_ok_and(|now| now == page));
        Self { process: *PROCESS, pages: exported.keys().copied().collect() }
    }
}

type Mappings = Mutex<HashMap<PageId, Arc<Mapping>>>;

/// The pages of other processes that one device has mapped. Groups share them, since the driver
/// may refuse a page that lies where an unused group still has a freed one.
pub struct Imports {
    context: Arc<CudaContext>,
    by_process: HashMap<u64, Arc<Mappings>>,
}

impl Imports {
    pub fn new(context: Arc<CudaContext>) -> Self {
        Self { context, by_process: HashMap::new() }
    }

    pub fn unmap_freed(&mut self, exporter: &Exporter) {
        let is_left = |page: &PageId| exporter.pages.binary_search(page).is_ok();
        self.of(exporter).lock().retain(|page, _| is_left(page));
    }

    /// The address of an exported buffer of `bytes`, and the mapping that it needs.
    pub fn map(
        &mut self,
        exporter: &Exporter,
        export: &Export,
        bytes: u64,
    ) -> DriverResult<(u64, Arc<Mapping>)> {
        let context = self.context.clone();
        let mut mappings = self.of(exporter).lock();
        let mapping = match mappings.get(&export.page) {
            Some(mapping) => mapping.clone(),
            None => Arc::new(Mapping::open(context, export.handle)?),
        };
        mappings.insert(export.page, mapping.clone());
        if export.offset.saturating_add(bytes) > mapping.bytes {
            return Err("a rank named memory outside its page".into());
        }
        Ok((mapping.start + export.offset, mapping))
    }

    fn of(&mut self, exporter: &Exporter) -> &Mappings {
        static ALL: Mutex<BTreeMap<(usize, u64), Weak<Mappings>>> = Mutex::new(BTreeMap::new());
        let key = (self.context.ordinal(), exporter.process);
        self.by_process.entry(exporter.process).or_insert_with(|| {
            let mut all = ALL.lock();
            all.retain(|_, mappings| mappings.strong_count() > 0);
            let mappings = all.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            all.insert(key, Arc::downgrade(&mappings));
            mappings
        })
    }
}

/// Another process's page. Hold it until the copies from and to it have ended.
pub struct Mapping {
    start: u64,
    bytes: u64,
    context: Arc<CudaContext>,
}

impl Mapping {
    fn open(context: Arc<CudaContext>, handle: IpcHandle) -> DriverResult<Self> {
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let (handle, mut start) = (sys::CUipcMemHandle { reserved: bytemuck::cast(handle) }, 0);
        context.bind_to_thread()?;
        // SAFETY: the driver checks the handle, and only fills in `start`.
        unsafe { sys::cuIpcOpenMemHandle_v2(&mut start, handle, flags) }.result()?;
        let mut mapping = Self { start, bytes: 0, context };
        mapping.bytes = extent_of_page(start)?.1;
        Ok(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.context.bind_to_thread().is_ok() {
            // SAFETY: nothing uses the mapping any more.
            unsafe { sys::cuIpcCloseMemHandle(self.start) };
        }
    }
}

/// The start and length of the allocation that holds `address`.
fn extent_of_page(address: u64) -> DriverResult<(u64, u64)> {
    let (mut start, mut bytes) = (0, 0);
    // SAFETY: the call only fills in the two numbers.
    unsafe { sys::cuMemGetAddressRange_v2(&mut start, &mut bytes, address) }.result()?;
    Ok((start, bytes as u64))
}

fn id_of_page(start: u64) -> DriverResult<PageId> {
    let (mut id, attribute) = (0_u64, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID);
    // SAFETY: this attribute is 64 bits long, and an address that is no longer valid is an error.
    unsafe { sys::cuPointerGetAttribute((&raw mut id).cast(), attribute, start) }.result()?;
    Ok(id)
}
