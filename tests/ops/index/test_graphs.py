"""Message passing: values are one process's, and traffic follows the edges that cross ranks."""

import pytest
import torch
import torch.nn.functional as F
from support import R, S, agree, exhaustive_except, fail_alike, leaf, may_gather, on, sent
from whole_models import Scaled, compared

import meshfold

NODES, WIDTH = 601, 32


def ring():
    """Each node hears from six near ones, in no order. The last node hears from none."""
    nodes = torch.arange(NODES - 1)
    edges = torch.cat([torch.stack([nodes.roll(step), nodes]) for step in (-3, -2, -1, 1, 2, 3)], 1)
    return torch.randn(NODES, WIDTH, dtype=torch.float64), edges[:, torch.randperm(edges.shape[1])]


def reduced(how, include_self=False):
    def layer(x, edges):
        messages = (x[edges[0]] - x.index_select(0, edges[1])).relu() + x[edges[0]].round()  # which has ties
        index = edges[1].view(-1, 1).expand_as(messages)
        return x.clone().scatter_reduce_(0, index, messages, how, include_self=include_self)

    return layer


def attention(x, edges):
    source, target = edges
    scores = x[:, 0][source] + x[:, 1][target]
    highest = scores.new_zeros(NODES).scatter_reduce_(0, target, scores.detach(), "amax", include_self=False)
    weights = (scores - highest[target]).exp()
    weights = weights / weights.new_zeros(NODES).index_add_(0, target, weights)[target]
    return torch.zeros(x.shape, dtype=x.dtype).index_put_((target,), weights[:, None] * x[source], True)


def with_self_loops(x, edges):
    edges = torch.cat([edges[:, edges[0] != edges[1]], torch.arange(NODES).repeat(2, 1)], 1)
    messages = torch.gather(x, dim=0, index=edges[0][:, None].expand(-1, WIDTH))
    return messages.new_zeros(x.shape).scatter_add(0, edges[1][:, None].expand_as(messages), messages)


LAYERS = {how: reduced(how) for how in ("sum", "mean", "amax", "amin")}
LAYERS |= {f"{how} with self": reduced(how, True) for how in ("sum", "mean", "amax")}
LAYERS |= {"attention": attention, "self loops": with_self_loops}


@pytest.mark.parametrize("name", exhaustive_except(LAYERS, "mean", "attention"))
@pytest.mark.parametrize("dims", [{0: 0}, {0: 0, 1: 1}], ids=["plain edges", "sharded edges"])
def test_only_crossing_edges_send_rows(gloo, name, dims):
    x, edges = ring()
    found = compared(gloo, LAYERS[name], x, edges, dims=dims)
    assert found.placements == (S(0),)
    assert found.sent < 0.25 * x.nbytes + 3 * edges.nbytes * (len(dims) - 1)


def batched_sums(x, edges):
    messages = torch.cat([x[:, edges[0]], x.index_select(-2, edges[1])], -1)
    messages = F.layer_norm(F.linear(messages, torch.ones(WIDTH, 2 * WIDTH).tril().to(x) / 9).tanh(), (WIDTH,))
    messages = messages * (edges[0] % 7).view(-1, 1)
    messages += x[..., edges[1], :]
    return messages.new_zeros(x.shape).index_add_(1, edges[1], messages.relu_())


def batched_attention(x, edges):
    source, target = edges
    keys = x.gather(1, source[None, :, None].expand(len(x), -1, WIDTH)).view(len(x), -1, 4, WIDTH // 4)
    scores = (keys * x[:, target].unflatten(2, (4, -1))).sum(-1)[..., :2]
    index = target.view(1, -1, 1).expand_as(scores)
    highest = scores.new_zeros(len(x), NODES, 2).scatter_reduce_(1, index, scores.detach(), "amax", include_self=False)
    weights = (scores - highest[:, target]).exp()
    weights = weights / weights.new_zeros(highest.shape).scatter_add_(-2, index, weights)[:, target]
    messages = (weights.unsqueeze(-1) * keys[:, :, 2:]).flatten(2)[1:]
    return torch.zeros_like(x[1:, :, ::2]).index_add(1, target, messages)


def with_one_number_for_each_edge(x, edges):
    weights = x.mean((0, 2))[edges[0]]
    return x.index_add(1, edges[1], x[:, edges[0]] * weights[:, None])


@pytest.mark.parametrize("layer", [batched_sums, batched_attention, with_one_number_for_each_edge])
@pytest.mark.parametrize("dims", [{0: 1}, {0: 1, 1: 1}], ids=["plain edges", "sharded edges"])
def test_a_batch_of_fields_on_one_graph(gloo, layer, dims):
    x, edges = torch.randn(3, NODES, WIDTH, dtype=torch.float64), ring()[1]
    found = compared(gloo, layer, x, edges, dims=dims)
    assert found.placements == (S(1),)
    assert found.sent < 0.1 * x.nbytes + 3 * edges.nbytes * (len(dims) - 1)


def written_through_a_view(messages):
    messages[1].mul_(2)
    messages[:, :, 3:].add_(1)
    return messages


@may_gather
@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda y: y[2:, :, 5:].cumsum(1),
        lambda y: y.view(-1, WIDTH),
        lambda y: y.permute(2, 1, 0)[3:].sin(),
        lambda y: y[:, 5:900] * y.sum(1, keepdim=True) / 99,
        lambda y: torch.einsum("bef,bef->eb", y, y).softmax(1),
        lambda y: torch.stack([y, y.cos()])[torch.tensor([1, 0, 1])],
        lambda y: F.linear(y, torch.ones(8 * WIDTH, WIDTH).tril().to(y)).tanh().mean(2),
        written_through_a_view,
    ],
)
def test_any_use_of_a_batch_of_messages(gloo, use, low_memory):
    x, edges = torch.randn(3, NODES, WIDTH, dtype=torch.float64), ring()[1]
    compared(gloo, lambda x: use(x[:, edges[0]]), x, dims={0: 1}, strict=False, low_memory=low_memory)


@pytest.mark.exhaustive
def test_a_graph_without_locality_sends_each_node_once_to_each_rank(gloo):
    x, _ = ring()
    edges = torch.randint(NODES, (2, 20 * NODES))
    assert compared(gloo, with_self_loops, x, edges, dims={0: 0}, mesh=(2, 2)).sent < 2 * x.nbytes


@pytest.mark.parametrize("dims", [{0: 0}, {0: 0, 1: 1}], ids=["plain edges", "sharded edges"])
def test_sorted_edges_stay_where_they_are(gloo, dims):
    x, edges = ring()
    edges = edges[:, edges[1].argsort()]
    assert compared(gloo, reduced("sum"), x, edges, dims=dims).sent < 0.1 * x.nbytes


def test_features_of_edges_come_in_and_go_out_in_their_order(gloo):
    x, edges = ring()
    features = torch.randn(edges.shape[1], WIDTH, dtype=x.dtype)
    compared(gloo, lambda x, edges, own: x[edges[0]] * own + x[edges[1]], x, edges, features, dims={0: 0, 2: 0})


@pytest.mark.parametrize("how", ["sum", "amax"])
def test_pooling_by_a_whole_index_sends_only_totals(ranks, how):
    def pooled(x, graphs):
        return x.new_zeros(2, 8).scatter_reduce_(0, graphs[:, None].expand_as(x), x, how, include_self=how == "sum")

    x = leaf(400, 8)
    assert sent(agree(ranks, pooled, (x, S(0)), (torch.arange(400) // 200, R))) < 0.2 * x.nbytes


@pytest.mark.exhaustive
def test_inference_mode_and_noise_for_each_edge(gloo):
    def layer(x, edges):
        torch.manual_seed(0)
        with torch.inference_mode():
            edges = edges.clone()
            return attention(x, edges) + torch.zeros_like(x).index_add(0, edges[1], torch.randn_like(x[edges[0]]))

    x, edges = ring()
    compared(gloo, layer, x, edges, dims={0: 0, 1: 1})


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv", "TransformerConv"])
def test_layers_of_pytorch_geometric(gloo, name):
    layer, (x, edges) = getattr(pytest.importorskip("torch_geometric.nn"), name), ring()

    def function(x, edges):
        torch.manual_seed(0)
        return layer(WIDTH, WIDTH).double()(x, edges)

    assert compared(gloo, function, x, edges, dims={0: 0}).sent < 0.25 * x.nbytes


def test_a_bad_edge_raises_on_all_ranks(gloo):
    x, edges = ring()
    edges[0, 5] = NODES

    def job(mesh):
        with pytest.raises(IndexError, match="out of bounds"):
            meshfold.shard_input(Scaled(reduced("sum"), x), mesh, {0: 0})(x, edges)

    on(gloo, (3,), job)


@pytest.mark.parametrize("how", exhaustive_except(["sum", "mean", "amax", "prod"], "amax"))
def test_many_updates_to_few_rows(ranks, how):
    def scattered(x, index, updates):
        return x.scatter_reduce(1, index[None, :, None].expand_as(updates), updates, how, include_self=False)

    updates = leaf(2, 90, 3).detach().round().requires_grad_()
    placed = (leaf(2, 5, 3), S(1)), (torch.randint(4, (90,)), S(0)), (updates, S(1))
    observed = agree(ranks, scattered, *placed, order=1 if how == "prod" else 2)
    assert how == "prod" or sent(observed) < updates.nbytes
    agree(ranks, scattered, (torch.ones(2, 5, 3).long(), S(1)), (torch.randint(4, (90,)), S(0)), (updates.long(), R))


def test_an_index_that_is_expanded_for_each_sample_sends_one_number_for_a_row(ranks):
    def moved(x, index):
        index = index[..., None].expand(-1, -1, 64)
        return x.scatter_add(1, index, x.gather(1, index))

    x, index = leaf(2, 12, 64), torch.randint(12, (2, 12))
    assert sent(agree(ranks, moved, (x, S(1)), (index, S(1)))) < 4 * x.nbytes
    wrong = torch.tensor([0, -1, 2, 3])
    fail_alike(
        ranks, RuntimeError, lambda x, i: x.gather(0, i[:, None].expand(4, 3)), (leaf(5, 3), S(0)), (wrong, S(0))
    )


PRODUCTS = {
    "coo": lambda a, x: torch.sparse.mm(a, x),
    "csr": lambda a, x: a.to_sparse_csr() @ x,
    "vector": lambda a, x: a.t() @ x[:, 0],
    "amax": lambda a, x: torch.sparse.mm(a.to_sparse_csr(), x, "amax"),
    "addmm": lambda a, x: torch.sparse.addmm(x, a, x, beta=2, alpha=3),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", exhaustive_except(PRODUCTS, "coo", "amax"))
def test_a_sparse_matrix_times_sharded_rows(gloo, name):
    x, edges = ring()
    values = torch.randn(edges.shape[1], dtype=x.dtype)

    def product(x):
        return PRODUCTS[name](torch.sparse_coo_tensor(edges, values, (NODES, NODES)), x)

    found = compared(gloo, product, x, dims={0: 0})
    assert found.placements == (S(0),) and found.sent < 0.05 * x.nbytes


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("product", [torch.matmul, lambda x, a: F.linear(x, a.to_sparse_csr(), torch.ones(9).to(x))])
def test_sharded_rows_times_a_sparse_weight(gloo, product):
    weight = torch.randn(9, 9, dtype=torch.float64).relu()
    found = compared(gloo, lambda x: product(x, weight.to_sparse()), torch.randn(50, 9).double(), dims={0: 0})
    assert found == ((S(0),), 0)


def with_learned_entries(a, x):
    rows, columns = a.indices()
    scores = torch.sparse_coo_tensor(a.indices(), values=(x[rows] * x[columns]).sum(1), size=a.shape)
    return torch.sparse.mm(torch.sparse.softmax(scores, 1), x)


def with_a_gradient_for_both(a, x):
    of_x, of_a = torch.autograd.grad(torch.sparse.mm(a.requires_grad_(), x).sin().sum(), [x, a])
    return x * of_x + torch.sparse.mm(of_a, x)


OTHER_SPARSE_CALLS = {
    "learned entries": with_learned_entries,
    "gradients": with_a_gradient_for_both,
    "csr": lambda a, x: torch.sparse_csr_tensor(torch.arange(41), x.argmax(1), x[:, 0].detach(), a.shape) @ x,
    "to_sparse": lambda a, x: torch.sparse.mm((x @ x.T).relu().to_sparse(), x),
    "sparse_mask": lambda a, x: torch.sparse.mm((x @ x.T).sparse_mask(a), x),
    "sampled_addmm": lambda a, x: torch.sparse.sampled_addmm(a.to_sparse_csr(), x, x.T).values(),
    "add": lambda a, x: x @ x.T + a,
    "add_": lambda a, x: (x @ x.T).add_(a),
    "mul": lambda a, x: (a * (x @ x.T)).to_dense(),
    "bmm": lambda a, x: torch.bmm(torch.stack([a, a]), torch.stack([x, 2 * x])),
    "index_select": lambda a, x: a.index_select(0, x.argmax(1)) @ x,
}


@may_gather
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", OTHER_SPARSE_CALLS)
def test_any_other_call_with_a_sparse_tensor(gloo, name):
    matrix, x = (torch.randn(40, 40, dtype=torch.float64) - 1).relu(), torch.randn(40, 6, dtype=torch.float64)
    compared(gloo, lambda x: OTHER_SPARSE_CALLS[name](matrix.to_sparse(), x), x, dims={0: 0}, strict=False)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_the_gather_for_a_sparse_tensor_is_reported(gloo):
    with pytest.raises(meshfold.GatherError, match="add"):
        compared(gloo, lambda x: x + torch.eye(600).to_sparse(), torch.randn(600, 600), dims={0: 0})


@pytest.mark.parametrize("placement", [S(0), S(1), R], ids=str)
def test_a_sparse_matrix_gets_its_gradient(ranks, placement):
    def product(values, x):
        return torch.sparse.mm(torch.sparse_coo_tensor([[0, 0, 1, 0], [4, 1, 2, 4]], values, (3, 5)), x)

    with meshfold.enabled(replicate_plain=True):
        agree(ranks, product, (leaf(4), None), (leaf(5, 6), placement))
