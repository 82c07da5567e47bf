import numpy as np
from scipy.sparse import csr_array
from sklearn.svm import LinearSVC

from pyg_textgnn.lexical.svm import fit_svm


def test_solution_matches_liblinear_on_scaled_features(monkeypatch):
    monkeypatch.setattr("pyg_textgnn.lexical.svm.TOLERANCE", 1e-4)
    rng = np.random.default_rng(0)
    features = csr_array(rng.random((120, 30), np.float32) * (rng.random((120, 30)) < 0.3))
    rows = rng.permutation(120)[:90]
    is_positive = features[rows] @ rng.normal(size=30) > 0.5
    costs = rng.uniform(0.5, 3, 90)
    scale = rng.uniform(0.2, 2, 30)
    weights, bias = fit_svm(features, rows, is_positive, costs, scale**2, 0.3**2, rng)
    reference = LinearSVC(tol=1e-8, intercept_scaling=0.3).fit(
        features[rows].toarray() * scale, is_positive, costs
    )
    np.testing.assert_allclose(weights, reference.coef_[0] * scale, atol=2e-3)
    np.testing.assert_allclose(bias, reference.intercept_[0], atol=2e-3)
