//! Locks a mutex that no thread can have poisoned.

use std::sync::{Mutex, MutexGuard};

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("the daemon's threads do not panic")
}
