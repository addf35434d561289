//! The three ways to declare a type's layout. Each one implements both writing and reading.

/// A structure that can gain fields. Those under `added` came after format 1.
macro_rules! structure {
    ($type:ty { $($field:ident),* $(,)? } $(added { $($added:ident),* $(,)? })?) => {
        impl Wire for $type {
            #[inline]
            fn write(&self, output: &mut Vec<u8>) {
                write_group(output, |output| {
                    $(self.$field.write(output);)*
                    $($(self.$added.write(output);)*)?
                });
            }

            #[inline]
            fn read(input: &mut Input<'_>) -> Result<Self, ReadError> {
                input.group(|input| {
                    Ok(Self {
                        $($field: Wire::read(input)?,)*
                        $($($added: input.added()?,)*)?
                    })
                })
            }
        }
    };
}

/// A small structure that will never gain a field, and so is written without a length.
macro_rules! fixed {
    ($type:ty { $($field:tt),* }) => {
        impl Wire for $type {
            #[inline]
            fn write(&self, output: &mut Vec<u8>) {
                $(self.$field.write(output);)*
            }

            #[inline]
            fn read(input: &mut Input<'_>) -> Result<Self, ReadError> {
                Ok(Self { $($field: Wire::read(input)?),* })
            }
        }
    };
}

/// An enumeration. A variant is its number, followed by a group of its fields. To give a variant
/// more fields later, make its last field a `structure!`.
macro_rules! enumeration {
    ($type:ty {
        $($number:literal => $variant:ident
            $(($($position:ident),*))? $({$($field:ident),*})?),*
        $(,)?
    } $(otherwise $otherwise:ident)?) => {
        impl Wire for $type {
            #[inline]
            fn write(&self, output: &mut Vec<u8>) {
                #[allow(unreachable_patterns, unused_variables)]
                match self {
                    $(Self::$variant $(($($position),*))? $({$($field),*})? => {
                        ($number as u32).write(output);
                        write_group(output, |output| {
                            $($($position.write(output);)*)?
                            $($($field.write(output);)*)?
                        });
                    })*
                    // No reader knows this number, so the value stays unknown when read again.
                    $(Self::$otherwise => {
                        u32::MAX.write(output);
                        write_group(output, |_| ());
                    })?
                }
            }

            #[inline]
            fn read(input: &mut Input<'_>) -> Result<Self, ReadError> {
                let number = u32::read(input)?;
                input.group(|input| match number {
                    $($number => {
                        $($(let $position = Wire::read(input)?;)*)?
                        $($(let $field = Wire::read(input)?;)*)?
                        Ok(Self::$variant $(($($position),*))? $({$($field),*})?)
                    })*
                    $(_ if input.has_groups => Ok(Self::$otherwise),)?
                    _ => Err(ReadError::Unknown),
                })
            }
        }
    };
}

pub(super) use {enumeration, fixed, structure};
