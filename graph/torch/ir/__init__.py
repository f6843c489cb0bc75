"""The intermediate representation: a `Program` of ATen calls, which every stage reads."""
