//! One limit across many machines.
