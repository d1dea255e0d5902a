"""Branch and bound under `Total`, with one product problem for each visited cell."""

import logging
import time
from functools import partial

from cmdpfast._certification.certificate import Certificate
from cmdpfast._risk.certificate import Box, Cover, normalize_violation
from cmdpfast._risk.product_relaxation import ProductProblem, ProductRelaxation
from cmdpfast._risk.threshold_tree import Leaf
from cmdpfast._solvers.dispatch import solve_standard_form
from cmdpfast._solvers.improper_policies import DivergentTotalError
from cmdpfast._solvers.oracles.base import SolverResult, WarmStart
from cmdpfast._solvers.risk import branch_and_bound
from cmdpfast._solvers.risk.branch_and_bound import GAP_FRACTION, Incumbent, is_point
from cmdpfast._solvers.settings import SolverSettings

logger = logging.getLogger(__name__)


class ProductSearch(branch_and_bound.BranchAndBound):
    """Solves the product problem of each box to optimality."""

    relaxation: ProductRelaxation

    def _process_node(self, leaf: Leaf, cell: Box) -> None:
        if not self._solve_product(leaf, leaf.compute_bounding_box(self.cutoff), cell):
            logger.info("other start levels interfere; solving thresholds %s alone", cell.tolist())
            self._solve_product(leaf, cell, cell)
        if leaf.get_bound(cell) > self.cutoff:
            self.tree.split_or_close_leaf(leaf, cell)

    def _solve_product(self, leaf: Leaf, box: Box, cell: Box) -> bool:
        """Solve `cell`, and bound `box`. Returns whether `cell` needs no other solve."""
        logger.debug("pass over thresholds %s, solved at %s", box.tolist(), cell.tolist())
        start_time = time.monotonic()
        product = ProductProblem(self.relaxation, box, cell)
        # Evaluation on the product, and then on the model, each take about as long as building it.
        self.context.reserve_time(2 * (time.monotonic() - start_time))
        if product.certifier is None:
            cover = Cover(box, Certificate(0 * self.form.offsets))
            self.tree.record_cover(leaf, cover, product.compute_bounds(cover.certificate))
            return True
        self.context.check_interrupt()
        settings = SolverSettings(self.settings.rtol * GAP_FRACTION**2, self.settings.method)
        warm_start = WarmStart(self.multipliers)
        try:
            result = solve_standard_form(product.certifier, settings, self.context, warm_start)
        except DivergentTotalError as error:
            if error.proper_result is None:
                if product.has_multiple_starts:
                    return False
                raise
            result = error.proper_result
        with self.context.use_grace_period():
            self.context.check_interrupt()
            return self._record_result(leaf, product, result) or self.context.timed_out
        return True

    def _record_result(self, leaf: Leaf, product: ProductProblem, result: SolverResult) -> bool:
        certificate, bound = result.dual_bound
        cover, cell, weights = Cover(product.box, certificate), product.cell, certificate.weights
        if product.has_multiple_starts and (certificate.loop is not None or certificate.exclusions):
            return False
        if certificate.loop is not None:
            self.unbounded = cover if is_point(cell) else None
            return True
        if weights[0] and not self.objective:
            return True
        self.tree.record_cover(leaf, cover, product.compute_bounds(certificate))
        self.multipliers = -weights[1:] if weights[0] else self.multipliers
        if not (is_point(cell) and result.policy and bool(weights[0]) == self.objective):
            return True
        certifier = product.build_certifier(other_probability=0.0)
        means = certifier.evaluate_policy(result.policy).expectations
        if not (self.objective and certifier.form.list_violations(means)):
            objective = self.form.sense * means.returns[0]
            value = objective if self.objective else normalize_violation(weights, bound)
            build_policy = partial(product.lift_policy, result.policy)
            self._update_incumbent(Incumbent(float(value), means, weights, cell, build_policy))
        return leaf.get_bound(cell) <= self.cutoff or not product.has_multiple_starts
