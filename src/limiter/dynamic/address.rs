//! An IP address as keys and the HTTP layer carry it.

use std::net::{IpAddr, Ipv6Addr};

/// The bits of an IPv6 address, or of the mapped form of an IPv4 one, so that each address has one
/// value. These are two whole words: `IpAddr` is 17 unaligned bytes, and each copy of one stalls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Address(u64, u64);

impl Address {
    #[inline]
    fn from_bits(bits: u128) -> Self {
        Self((bits >> 64) as u64, bits as u64)
    }

    #[inline]
    pub(crate) fn bits(self) -> u128 {
        u128::from(self.0) << 64 | u128::from(self.1)
    }

    /// The address, unmapped.
    #[inline]
    pub(crate) fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.bits()).to_canonical()
    }

    #[inline]
    pub(crate) fn is_ipv4(self) -> bool {
        self.bits() >> 32 == 0xffff
    }

    /// The first `prefix` bits, and zeros.
    #[inline]
    pub(crate) fn network(self, prefix: u8) -> Self {
        Self::from_bits(self.bits() & !u128::MAX.unbounded_shr(prefix.into()))
    }
}

impl From<IpAddr> for Address {
    #[inline(always)]
    fn from(ip: IpAddr) -> Self {
        Self::from_bits(match ip {
            IpAddr::V4(ip) => 0xffff << 32 | u128::from(ip.to_bits()),
            IpAddr::V6(ip) => ip.to_bits(),
        })
    }
}
