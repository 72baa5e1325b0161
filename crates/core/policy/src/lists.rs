//! Adds to lists that keep their order, and hold no value twice.

/// Appends `value`, unless the list has it already.
pub(crate) fn push_unique<T: PartialEq>(list: &mut Vec<T>, value: T) {
    if !list.contains(&value) {
        list.push(value);
    }
}

pub(crate) fn union<T: PartialEq>(mut lower: Vec<T>, upper: Vec<T>) -> Vec<T> {
    for value in upper {
        push_unique(&mut lower, value);
    }
    lower
}
