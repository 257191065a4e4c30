//! Finds the cgroups of the socket that has sent a packet, or is to receive it.
//!
//! On the way out the packet knows its socket, and a helper tells the cgroups. On the way in the
//! socket has to be looked up, and TC has no such helper for that one. So the programs follow the
//! kernel's pointers, at offsets that the daemon has found in its BTF.

use core::{ffi::c_void, hint::black_box};

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_F_CURRENT_NETNS, BPF_FIB_LKUP_RET_FWD_DISABLED, BPF_FIB_LKUP_RET_NOT_FWDED,
        bpf_fib_lookup as RouteQuery,
    },
    btf_maps::Array,
    helpers::generated::{
        bpf_fib_lookup, bpf_probe_read_kernel, bpf_sk_lookup_tcp, bpf_sk_lookup_udp,
        bpf_sk_release, bpf_skb_ancestor_cgroup_id,
    },
    macros::btf_map,
};
use shaper_common::{
    abi::key::{Address, Field, Key},
    classify::KernelOffsets,
    parse::protocol,
};

use crate::context::Tc;

#[btf_map]
static OFFSETS: Array<KernelOffsets, 1> = Array::new();

/// The low half of an id is unique among the cgroups that exist.
pub fn senders_ancestor(skb: *mut __sk_buff, level: u32) -> u32 {
    // SAFETY: the pointer is the program's context.
    unsafe { bpf_skb_ancestor_cgroup_id(skb, level as i32) as u32 }
}

/// The address of its `struct cgroup`.
pub fn receivers_cgroup(context: Tc, key: &Key) -> Option<u64> {
    Some(read(receiver(context, key)?, OFFSETS.get(0)?.socket_cgroup))
}

/// Like [`senders_ancestor`], for the cgroup at an address.
pub fn ancestor(cgroup: u64, level: u32) -> Option<u32> {
    let offsets = OFFSETS.get(0)?;
    if level > read(cgroup, offsets.cgroup_level) {
        return None;
    }
    let ancestor = read(cgroup, offsets.cgroup_ancestors + 8 * level);
    Some(read::<u64>(read(ancestor, offsets.cgroup_node), offsets.node_id) as u32)
}

/// The socket's address. RCU keeps its memory until the program returns.
fn receiver(context: Tc, key: &Key) -> Option<u64> {
    // Only TCP and UDP have ports.
    let port = |field| Some((key.optional(field)? as u16).to_be());
    let ports: u32 = bytemuck::cast([port(Field::SPORT)?, port(Field::DPORT)?]);
    // A socket that listens on every address would also claim what is only passing through.
    if context.is_for_another_host() || is_forwarded(context, key) {
        return None;
    }
    let ([a, b, c, d], [e, f, g, h]) = (on_the_wire(key.src), on_the_wire(key.dst));
    let (skb, netns) = (context.skb.cast(), BPF_F_CURRENT_NETNS as u64);
    let look_up = |tuple: &mut [u32]| {
        let (len, tuple) = (size_of_val(tuple) as u32, tuple.as_mut_ptr().cast());
        // SAFETY: the words are a `bpf_sock_tuple` of one family, and have that length.
        unsafe {
            if key.optional(Field::PROTO) == Some(protocol::TCP.into()) {
                bpf_sk_lookup_tcp(skb, tuple, len, netns, 0)
            } else {
                bpf_sk_lookup_udp(skb, tuple, len, netns, 0)
            }
        }
    };
    let socket = if key.is_v6() {
        look_up(&mut [a, b, c, d, e, f, g, h, ports])
    } else {
        look_up(&mut [a, e, ports])
    };
    if socket.is_null() {
        return None;
    }
    // The verifier allows no arithmetic on a socket, but does on a copy that a helper has made.
    let address = read(black_box(&raw const socket) as u64, 0);
    // SAFETY: the lookup has taken a reference.
    unsafe { bpf_sk_release(socket.cast()) };
    Some(address)
}

fn is_forwarded(context: Tc, key: &Key) -> bool {
    const AF_INET: u8 = 2;
    const AF_INET6: u8 = 10;
    // SAFETY: all zeros are a valid query, and the helper gets its length.
    let result = unsafe {
        let mut query: RouteQuery = core::mem::zeroed();
        query.family = if key.is_v6() { AF_INET6 } else { AF_INET };
        query.ifindex = key.get(Field::INTERFACE) as u32;
        query.__bindgen_anon_3.ipv6_src = on_the_wire(key.src);
        query.__bindgen_anon_4.ipv6_dst = on_the_wire(key.dst);
        bpf_fib_lookup(context.skb.cast(), &raw mut query, size_of::<RouteQuery>() as i32, 0)
    };
    !matches!(result as u32, BPF_FIB_LKUP_RET_NOT_FWDED | BPF_FIB_LKUP_RET_FWD_DISABLED)
}

/// IPv4 has only the first word.
fn on_the_wire([high, low]: Address) -> [u32; 4] {
    bytemuck::cast([high.to_be(), low.to_be()])
}

/// Zero if there is no such memory.
pub fn read<T: bytemuck::Pod>(address: u64, offset: u32) -> T {
    let (mut value, from) = (T::zeroed(), address.wrapping_add(offset.into()) as *const c_void);
    // SAFETY: the helper checks the address, and any bytes are a valid `T`.
    unsafe { bpf_probe_read_kernel((&raw mut value).cast(), size_of::<T>() as u32, from) };
    value
}
