//! If tokenwell linked `std`, this would have two panic handlers; if `alloc`, no allocator.
#![no_std]

use tokenwell::{BareBucket, Quota};

const PACKETS: Quota = Quota::expect(Quota::per_second(1000));
static BUCKET: BareBucket = BareBucket::new();

#[unsafe(no_mangle)]
extern "C" fn admit(now: u64) -> bool {
    BUCKET.try_acquire(1, &PACKETS, now).is_ok()
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
