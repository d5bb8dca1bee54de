//! Visits a module's parameters with their paths, as records and an optimizer's groups know them.

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, Int, Tensor};

pub trait PathVisitor {
    fn visit_float<const D: usize>(&mut self, path: String, param: &Param<Tensor<D>>);

    /// A parameter of integers or booleans.
    fn visit_other<const D: usize, K: Basic>(&mut self, _: String, _: ParamId, _: &Tensor<D, K>) {}
}

pub fn visit(model: &impl Module, visitor: &mut impl PathVisitor) {
    model.visit(&mut Walk { path: Vec::new(), visitor });
}

/// The path of each float parameter.
pub fn of_floats(model: &impl Module) -> Vec<String> {
    struct Paths(Vec<String>);

    impl PathVisitor for Paths {
        fn visit_float<const D: usize>(&mut self, path: String, _: &Param<Tensor<D>>) {
            self.0.push(path);
        }
    }

    let mut paths = Paths(Vec::new());
    visit(model, &mut paths);
    paths.0
}

struct Walk<'a, V> {
    path: Vec<String>,
    visitor: &'a mut V,
}

impl<V: PathVisitor> ModuleVisitor for Walk<'_, V> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.visitor.visit_float(self.path.join("."), param);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.visitor.visit_other(self.path.join("."), param.id, param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.visitor.visit_other(self.path.join("."), param.id, param);
    }
}
