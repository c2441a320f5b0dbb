//! Loads rdma-core on first need, so that hosts without it can still run the engine.

use std::ffi::{CStr, c_int, c_void};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::{mem, ptr};

use keelgram_sys::process::{self, PerProcess};
use libc::sockaddr;

use super::abi::*;
use super::fork::{self, without_forks};

const VERBS: &CStr = c"libibverbs.so.1";
const CM: &CStr = c"librdmacm.so.1";
const SYSTEM_PROVIDERS: &str = "/etc/libibverbs.d";

/// Those before the lone semicolon are required, and the rest are not.
macro_rules! functions {
    (
        $($name:ident($($argument:ty),*) $(-> $result:ty)?;)*
        ;
        $($extra:ident($($extra_argument:ty),*) -> $extra_result:ty;)*
    ) => {
        /// The exported functions of librdmacm and libibverbs. The fast path needs none of them:
        /// it goes through each device's own table.
        pub struct Library {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub(super) $extra: Option<unsafe extern "C" fn($($extra_argument),*) -> $extra_result>,)*
            /// The program loaded librdmacm itself, and may rely on the contexts it keeps.
            pub(super) is_shared: bool,
            /// A switch of libibverbs, unless the program uses that too.
            may_destroy_disowned: Option<&'static AtomicBool>,
        }

        impl Library {
            /// # Safety
            /// `handle` is librdmacm, which depends on libibverbs.
            unsafe fn resolve(handle: *mut c_void, is_shared: bool) -> Result<Self, String> {
                // SAFETY: each name ends in a zero, and each type is the header's.
                unsafe {
                    Ok(Self {
                        $($name: symbol(handle, concat!(stringify!($name), "\0"))
                            .ok_or(concat!("rdma-core is too old for ", stringify!($name)))?,)*
                        $($extra: symbol(handle, concat!(stringify!($extra), "\0")),)*
                        is_shared,
                        may_destroy_disowned: None,
                    })
                }
            }
        }
    };
}

/// # Safety
/// `name` ends in a zero, and `T` is a pointer to what it names.
unsafe fn symbol<T>(handle: *mut c_void, name: &str) -> Option<T> {
    // SAFETY: the caller vouches for both.
    unsafe {
        let address = libc::dlsym(handle, name.as_ptr().cast());
        // A failure of ours must not be what the program's next dlerror returns.
        libc::dlerror();
        (!address.is_null()).then(|| mem::transmute_copy(&address))
    }
}

functions! {
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_ack_cq_events(*mut ibv_cq, u32);
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_attach_mcast(*mut ibv_qp, *const [u64; 2], u16) -> c_int;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_destroy_ah(*mut ibv_ah) -> c_int;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_detach_mcast(*mut ibv_qp, *const [u64; 2], u16) -> c_int;
    ibv_fork_init() -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    rdma_bind_addr(*mut rdma_cm_id, *const sockaddr) -> c_int;
    rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_create_event_channel() -> *mut rdma_event_channel;
    rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, u32) -> c_int;
    rdma_destroy_event_channel(*mut rdma_event_channel);
    rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    rdma_disconnect(*mut rdma_cm_id) -> c_int;
    rdma_establish(*mut rdma_cm_id) -> c_int;
    rdma_free_devices(*mut *mut ibv_context);
    rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    rdma_get_devices(*mut c_int) -> *mut *mut ibv_context;
    rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
    rdma_join_multicast(*mut rdma_cm_id, *const sockaddr, *mut c_void) -> c_int;
    rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
    rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
    rdma_resolve_addr(*mut rdma_cm_id, *const sockaddr, *const sockaddr, c_int) -> c_int;
    rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
    rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
    ;
    ibv_cmd_post_send(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;
    ibv_is_fork_initialized() -> c_int;
}

impl Library {
    /// Loads rdma-core, once in each process.
    pub fn get() -> Result<&'static Self, &'static str> {
        static LOADED: PerProcess<Result<Library, String>> = PerProcess::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(String::as_str)
    }

    fn load() -> Result<Self, String> {
        if process::is_confined() {
            return Err("the process changed its root before rdma-core was needed".into());
        }
        fork::register_handlers();
        let (handle, is_shared) = without_forks(open_fresh);
        let has_own_verbs = PROGRAM_HAS_VERBS.load(Ordering::Relaxed) || is_shared;
        if handle.is_null() {
            return Err("cannot load librdmacm.so.1 and libibverbs.so.1: install rdma-core".into());
        }
        fork::unmap_devices_in_children(!has_own_verbs);
        // SAFETY: the handle is librdmacm's.
        let mut library = unsafe { Self::resolve(handle, is_shared) }?;
        // libibverbs would say this on the program's standard error.
        if library.is_the_systems() && !Path::new(SYSTEM_PROVIDERS).exists() {
            return Err("libibverbs has no drivers: install ibverbs-providers".into());
        }
        library.prepare_for_forks(has_own_verbs)?;
        if !has_own_verbs {
            // SAFETY: it is a C `bool`, in a library that is never unloaded.
            library.may_destroy_disowned =
                unsafe { symbol(handle, "verbs_allow_disassociate_destroy\0") };
        }
        Ok(library)
    }

    /// Without this, nothing of a device that was reset can be destroyed. libibverbs clears the
    /// switch when it first lists the devices, so call this once one is known.
    pub(super) fn allow_destroying_disowned(&self) {
        self.may_destroy_disowned.inspect(|switch| switch.store(true, Ordering::Relaxed));
    }

    /// Drivers put their queues on the heap. Unless the kernel copies pinned pages for a child, a
    /// `fork` would part the parent from them.
    fn prepare_for_forks(&self, has_own_verbs: bool) -> Result<(), String> {
        const DISABLED: c_int = 0;
        // SAFETY: neither call takes arguments.
        let is_safe = without_forks(|| unsafe {
            self.ibv_is_fork_initialized.is_some_and(|status| status() != DISABLED)
                // It would change what a child inherits of the program's own registered memory.
                || !has_own_verbs && (self.ibv_fork_init)() == 0
        });
        let is_asked = || std::env::var_os("RDMAV_FORK_SAFE").is_some();
        match is_safe || is_asked() {
            true => Ok(()),
            false => Err("on this kernel a fork would break them: set RDMAV_FORK_SAFE=1".into()),
        }
    }

    fn is_the_systems(&self) -> bool {
        // SAFETY: dladdr fills in `found`, whose name lives as long as the library.
        let path = unsafe {
            let mut found: libc::Dl_info = mem::zeroed();
            if libc::dladdr(self.ibv_open_device as *const c_void, &mut found) == 0 {
                return false;
            }
            CStr::from_ptr(found.dli_fname).to_bytes()
        };
        path.starts_with(b"/lib") || path.starts_with(b"/usr/lib")
    }
}

/// libibverbs was loaded before any engine, here or in an ancestor, asked for it.
static PROGRAM_HAS_VERBS: AtomicBool = AtomicBool::new(false);

/// Returns librdmacm or null, and whether the program had loaded it already.
///
/// librdmacm keeps one context for each device for ever, and a forked child cannot use its
/// parent's. Unloading the inherited copy is the only way to make it forget them.
fn open_fresh() -> (*mut c_void, bool) {
    static HAS_ASKED: AtomicBool = AtomicBool::new(false);
    static INHERITED: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    // SAFETY: the names are C strings. Nothing of the parent's is used or dropped in a child.
    unsafe {
        let inherited = INHERITED.load(Ordering::Relaxed);
        if !inherited.is_null() {
            libc::dlclose(inherited);
        }
        if !HAS_ASKED.swap(true, Ordering::Relaxed) {
            let loaded = libc::dlopen(VERBS.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
            PROGRAM_HAS_VERBS.store(!loaded.is_null(), Ordering::Relaxed);
        }
        // Its drivers register themselves with libibverbs, so that one must stay.
        libc::dlopen(VERBS.as_ptr(), libc::RTLD_NOW | libc::RTLD_NODELETE);
        let mut handle = libc::dlopen(CM.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let is_shared = !handle.is_null();
        if !is_shared {
            handle = libc::dlopen(CM.as_ptr(), libc::RTLD_NOW);
        }
        // A failure of ours must not be what the program's next dlerror returns.
        libc::dlerror();
        INHERITED.store(handle, Ordering::Relaxed);
        (handle, is_shared)
    }
}
