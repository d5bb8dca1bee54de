//! Our element types beside Burn's.

use burn::tensor::{BoolStore, DType};

use crate::element::DataType;

macro_rules! same_as_burn {
    ($($name:ident),*) => {
        impl From<DataType> for DType {
            fn from(data_type: DataType) -> Self {
                match data_type {
                    $(DataType::$name => Self::$name,)*
                    DataType::Bool => Self::Bool(BoolStore::Native),
                }
            }
        }

        impl TryFrom<DType> for DataType {
            type Error = ();

            fn try_from(dtype: DType) -> Result<Self, ()> {
                match dtype {
                    $(DType::$name => Ok(Self::$name),)*
                    DType::Bool(BoolStore::Native | BoolStore::U8) => Ok(Self::Bool),
                    _ => Err(()),
                }
            }
        }
    };
}

same_as_burn!(F64, F32, F16, BF16, I64, I32, I16, I8, U64, U32, U16, U8);
